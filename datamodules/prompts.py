"""The work of a loader worker: read a record, decode its media, and prepare it for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL.Image import Image
from torch.utils.data import Dataset

from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.records.sample import Sample
from mmrl.utils.errors import MMRLError, RecordError, require

from .layouts.templates import PromptFormatter
from .media.download import with_local_media
from .media.load_image import load_image
from .media.load_video import ClipReader
from .media.locate import with_size_keys_only

if TYPE_CHECKING:  # it brings in transformers, which reading records does without
    from mmrl.policy.preparer import Preparer


def reject_videos(sample: Sample) -> None:
    """Raises a config error, so that skipping bad records cannot silently drop every video."""
    require(
        not sample.videos,
        f"{sample.where}: it has a video, which ImageDataModule does not read. Use --data VideoDataModule.",
    )


@dataclass
class PromptDataset(Dataset[Prompt | MMRLError]):
    """Samples as prompts. A record that cannot be used gives its error, which the training step raises or counts."""

    samples: Sequence[Sample]
    formatter: PromptFormatter
    preparer: "Preparer | None"
    """None where records are only loaded, to check them."""
    skip_bad: bool
    clip_reader: ClipReader | None = None
    fetch_urls: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Prompt | MMRLError:
        assert self.preparer is not None
        try:
            return self.preparer(*self.load(self.samples[index]))
        except MMRLError as error:
            return error

    def load(self, sample: Sample) -> tuple[Sample, list[Image], list[Clip]]:
        """The sample with its prompt formatted, and its decoded media."""
        if self.clip_reader is None:
            reject_videos(sample)
        try:
            sample = self.formatter(with_local_media(sample) if self.fetch_urls else sample)
            if sample.image_options and self.preparer and not self.preparer.qwen_vl_utils:
                sample = with_size_keys_only(sample)
            images = [load_image(source) for source in sample.images]
            return sample, images, [self.clip_reader(source) for source in sample.videos] if self.clip_reader else []
        except RecordError as error:
            raise RecordError(f"{sample.where}: {error}") from None

    def collate(self, items: list[Prompt | MMRLError]) -> PromptBatch:
        prompts = [item for item in items if isinstance(item, Prompt)]
        errors = [item for item in items if isinstance(item, MMRLError)]
        # An error that is not the record's own stops a run that skips bad records too.
        fatal = [error for error in errors if not isinstance(error, RecordError)]
        return PromptBatch(prompts, fatal or errors, self.skip_bad and not fatal)
