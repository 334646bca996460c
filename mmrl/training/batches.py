"""From what a loader gives to this rank's prompts."""

import warnings
from collections.abc import Sequence
from typing import cast

from PIL.Image import Image

from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.records.sample import Sample
from mmrl.training.loop import Loop, TrainingLoop
from mmrl.utils.errors import ConfigError, RecordError
from mmrl.utils.tally import Tally

Batch = PromptBatch | Sequence[Sample]


def prompts_of(loop: Loop, batch: Batch, tally: Tally, stage: str, warned: set[str]) -> list[Prompt]:
    """The batch's prompts. A loader worker's error stops all ranks here, or is counted if its record may be skipped."""
    with loop.ranks.together():
        if not isinstance(batch, PromptBatch):
            preparer = cast(TrainingLoop, loop).train_preparer if stage == "train" else loop.preparer
            return [_prepare(preparer, sample) for sample in batch]
        if batch.errors and not batch.skip_bad:
            raise batch.errors[0]
    if batch.skip_bad:
        tally.total(f"{stage}/skipped_records", len(batch.errors))
    for error in {str(error) for error in batch.errors} - warned:
        warned.add(error)
        warnings.warn(f"Skipped {error}", stacklevel=1)
    return batch.prompts


def _prepare(preparer: Preparer, sample: Sample) -> Prompt:
    if not isinstance(sample, Sample):
        raise ConfigError("A batch must be a list of mmrl.Sample. Give your DataLoader collate_fn=list.")
    if not all(isinstance(item, Image | Clip) for item in (*sample.images, *sample.videos)):
        raise RecordError(
            f"{sample.where}: its media are not loaded. Give PIL images and Clips, or use an mmrl DataModule."
        )
    return preparer(sample, sample.images, sample.videos)
