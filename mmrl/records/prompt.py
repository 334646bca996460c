"""A sample made ready for one model: token ids, positions and resized pixels."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import chain, pairwise
from typing import Any

from jaxtyping import Bool, Int, UInt8
from torch import Tensor

from mmrl.records.routes import Routes
from mmrl.records.sample import Sample
from mmrl.records.thumbnails import Preview
from mmrl.utils.errors import MMRLError
from mmrl.utils.seeds import derive_seed


@dataclass
class Medium:
    """One image or video, at the size the vision encoder takes and still 8-bit. An image's tiles are its frames.

    For a model without an adapter, it is at the size that the processor is given.

    Attributes:
        pixels: The frames. A video's last one is repeated until they fill whole temporal patches.
        digests: A hash of each frame. Equal frames share one forward pass of the vision encoder.
        times: For a video, the seconds of each frame but the repeats. Empty for an image.
        transient: Whether it was altered for one pass, so that its vision features are not worth caching.
        size: The height and width of the image that its tiles were cut from, if the model lays them out by that.
        zoom: About how many of its pixels lie along one pixel that the model sees.
    """

    pixels: UInt8[Tensor, "frame 3 height width"]
    digests: tuple[bytes, ...]
    times: tuple[float, ...] = ()
    transient: bool = False
    size: tuple[int, int] | None = None
    zoom: float = 1.0

    @classmethod
    def of(
        cls,
        pixels: UInt8[Tensor, "frame 3 height width"],
        times: Sequence[float] = (),
        transient: bool = False,
        size: tuple[int, int] | None = None,
    ) -> "Medium":
        pixels = pixels.contiguous()
        digests = []
        for frame in pixels:
            digest = blake2b(repr(tuple(frame.shape)).encode(), digest_size=16)
            digest.update(frame.numpy().data)
            digests.append(digest.digest())
        return cls(pixels, tuple(digests), tuple(times), transient, size)

    def altered(self, pixels: UInt8[Tensor, "frame 3 height width"]) -> "Medium":
        """The same medium with other pixels, for one pass."""
        return replace(Medium.of(pixels, self.times, True, self.size), zoom=self.zoom)

    @property
    def has_order(self) -> bool:
        """Whether it is a video that another order of its frames would change."""
        return bool(self.times) and len(set(self.digests)) > 1


@dataclass
class ProcessorCall:
    """How a model without an adapter got its inputs, so that they can be made again once a view has changed the prompt.

    Attributes:
        options: The processor's arguments, apart from the text and the media.
        digests: Those of the media that it was given.
        vision_mask: That of the ids that it returned.
    """

    options: dict[str, Any]
    digests: list[tuple[bytes, ...]]
    vision_mask: Bool[Tensor, "token"]


@dataclass(frozen=True)
class Readers:
    """How the DataModule loaded and sized a record's media, for a tool that goes back to their source.

    Attributes:
        altered: What a media check did to the prompt's images and clips, which is then done to those that come back.
    """

    image: Callable[[Any], Any] | None = None
    clip: Any = None
    qwen_vl_utils: bool = False
    altered: Callable[[Any], Any] | None = None

    def shown(self, item: Any) -> Any:
        return self.altered(item) if self.altered else item


@dataclass
class Prompt:
    """What the policy reads before its completion. Tensors stay on the CPU until a pass needs them."""

    sample: Sample
    text: str
    """The chat as the template wrote it, before media are expanded."""
    ids: Int[Tensor, "token"]
    vision_mask: Bool[Tensor, "token"]
    positions: Int[Tensor, "axis token"]
    media: list[Medium] = field(default_factory=list)
    processor_output: dict[str, Any] = field(default_factory=dict)
    """For a model without an adapter: the rest of what its processor returned."""
    previews: list[Preview] = field(default_factory=list)
    """One for each image and video, in the order of the prompt."""
    remote: bool = False
    """Whether another rank sampled its completions. Then its pixels are not here."""
    holder: int = 0
    """For a remote prompt, that rank."""
    responses: list[Int[Tensor, "token"]] = field(default_factory=list)
    """The ids of each of the sample's responses, if the method learns from them."""
    processor_call: ProcessorCall | None = None
    """What ``processor_output`` came from."""
    for_teachers: dict[str, "Prompt"] = field(default_factory=dict, repr=False)
    """The same record, as each teacher that has a view of its own sees it."""
    readers: Readers = field(default_factory=Readers, repr=False)
    earlier_turns: list[tuple[Int[Tensor, "token"], Any]] = field(default_factory=list, repr=False)
    """If the responses end a transcript: the ids of each turn before them, and the ``Insert`` that followed it."""
    stream: tuple[int, ...] = ()
    """Sets apart the later turns of a group's episodes, which may be equal so far."""
    taught: dict[tuple[int, Any], Tensor] = field(default_factory=dict, init=False, repr=False)
    """What a teacher kept of a completion, by the teacher's number and the ids. It goes where the pixels go."""
    returned: dict[bytes, "Prompt"] = field(default_factory=dict, init=False, repr=False)
    """The observations of its episodes, by their key, for a rank that fetches the pixels."""
    routes: Routes | None = field(default=None, init=False, repr=False)
    """The experts that the sampler chose, if it recorded them. A changed copy of the prompt has none."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def next_position(self) -> int:
        """Where a completion starts. After a grid of vision tokens this is less than the token count."""
        return int(self.positions.max()) + 1

    @property
    def seed(self) -> int:
        """Sets this record's random streams apart from those of other records."""
        digests = (digest for medium in self.media for digest in medium.digests)
        return derive_seed(self.sample.id, self.text, *digests, *self.stream)

    @property
    def has_order(self) -> bool:
        """Whether it has a video that another order of its frames would change."""
        return any(medium.has_order for medium in self.media)

    def for_other_ranks(self) -> "Prompt":
        """A copy without pixels."""
        images, videos = [None] * len(self.sample.images), [None] * len(self.sample.videos)
        sample = replace(self.sample, images=images, videos=videos, crop=None)
        media = [replace(medium, pixels=medium.pixels[:0].clone()) for medium in self.media]
        heavy: dict[str, Any] = {"processor_output": {}, "previews": [], "for_teachers": {}, "earlier_turns": []}
        return replace(self, sample=sample, media=media, readers=Readers(), remote=True, **heavy)


class PromptBatch:
    """What a loader worker hands to the training step.

    Errors travel as values, since a loader that re-raises one buries its message in the worker's traceback.

    Args:
        prompts: The records that could be prepared.
        errors: Why each of the others could not.
        skip_bad: Whether to go on without those records.

    Attributes:
        following: The prompts of the epoch's next batch, if the loader looks ahead.
    """

    def __init__(self, prompts: list[Prompt], errors: list[MMRLError], skip_bad: bool) -> None:
        self.prompts = prompts
        self.errors = errors
        self.skip_bad = skip_bad
        self.following: list[Prompt] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Sent as one string of bytes. Otherwise each tensor would hold a file descriptor and a piece of /dev/shm,
        # and a batch of a few hundred prompts runs out of both.
        return _unpack_batch, (pickle.dumps((self.prompts, self.errors, self.skip_bad)),)


def with_following(batches: Iterable[PromptBatch]) -> Iterator[PromptBatch]:
    """The same batches, each of which knows the next one's prompts."""
    for batch, following in pairwise(chain(batches, [PromptBatch([], [], False)])):
        batch.following = following.prompts
        yield batch


def _unpack_batch(packed: bytes) -> PromptBatch:
    return PromptBatch(*pickle.loads(packed))
