"""What InternVL and LLaVA-OneVision share: square tiles of one size, and ordinary positions."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float, UInt8
from PIL.Image import Image
from torch import Tensor

from mmrl.policy.adapters.family import FamilyAdapter
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Sample
from mmrl.utils.devices import upload
from mmrl.utils.errors import require


class TileAdapter(FamilyAdapter):
    """Reads a frame as one tile, with the image processor's size and colours.

    The video processor's are not used: InternVL3.5 ships one that does not suit its vision encoder.
    """

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        size = processor.image_processor.size
        require(
            bool(size.get("height")) and size.get("height") == size.get("width"),
            f"This model reads square tiles, but size is {dict(size)}. "
            "Give it an equal height and width in --model.processor_kwargs.",
        )
        self.tile: int = size["height"]

    @abstractmethod
    def _images(self, sample: Sample, images: list[Image]) -> Iterator[tuple[Medium, str]]:
        """Each image's tiles, and the text that stands for them."""

    def _videos(self, clips: list[Clip]) -> Iterator[tuple[Medium, str]]:
        for clip in clips:
            medium = self._resized(clip, self.tile, self.tile)
            yield medium, self.processor.replace_video_token({"pixel_values_videos": medium.pixels[None]}, 0)

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        waiting = {
            self.processor.image_token: self._images(sample, [item for item in media if isinstance(item, Image)]),
            self.processor.video_token: self._videos([item for item in media if isinstance(item, Clip)]),
        }
        # The text sets the order: LLaVA-OneVision's template moves a turn's images ahead of its videos.
        pieces = re.split(f"({'|'.join(map(re.escape, waiting))})", text)
        if len(pieces) // 2 != len(media):
            raise ValueError(f"the chat template marks {len(pieces) // 2} of its {len(media)} images and videos")
        prepared = []
        for place in range(1, len(pieces), 2):
            medium, pieces[place] = next(waiting[pieces[place]])
            prepared.append(medium)
        ids = self.tokenizer("".join(pieces), **self._text_options(text))["input_ids"][0]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None], prepared)

    def _on_device(
        self, model: Any, units: Sequence[UInt8[Tensor, "1 3 height width"]]
    ) -> Float[Tensor, "tile 3 height width"]:
        return self._normalise(upload(torch.cat(list(units)), model.device)).to(model.dtype)
