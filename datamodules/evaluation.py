"""Loads a held-out set, as it is or with its media altered, which shows whether the model still looks at them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmrl.records.clip import Clip
from mmrl.records.prompt import PromptBatch
from mmrl.training.sets import EvalSet, MediaCheck, SetBatch
from mmrl.utils.errors import MMRLError, RecordError
from mmrl.utils.seeds import generator

from .loader import PromptLoader
from .prompts import PromptDataset


@dataclass
class CheckedDataset(PromptDataset):
    """One side of a media check. A record that the change would leave as it is gives None, and is not sampled."""

    media: MediaCheck | None = None

    def __getitem__(self, index: int) -> Any:
        try:
            sample = self.samples[index]
            if self.media and not (sample.videos or (sample.images and self.media == "hidden")):
                return None
            # The two sides are paired by their origin.
            sample, images, clips = self.load(replace(sample, origin=sample.origin or f"record {index + 1}"))
            assert self.preparer is not None
            if not self.media:
                return self.preparer(sample, images, clips)
            if self.media == "shuffled" and all(len(clip) < 2 for clip in clips):
                return None
            altered = _hidden if self.media == "hidden" else partial(_shuffled, record=sample.id)
            prompt = self.preparer(sample, list(map(altered, images)), list(map(altered, clips)))
            prompt.readers = replace(prompt.readers, altered=altered)
            return prompt
        except MMRLError as error:
            return None if self.media and isinstance(error, RecordError) else error  # the other side reports it


def _hidden(item: Any) -> Any:
    return replace(item, frames=np.zeros_like(item.frames)) if isinstance(item, Clip) else Image.new("RGB", item.size)


def _shuffled(clip: Any, record: str) -> Any:
    """The timestamps stay in order, or they would give it away. The same in every run, so that runs compare."""
    if not isinstance(clip, Clip):
        return clip
    stream, order = generator(0, "shuffled", record), torch.arange(len(clip))
    while len(clip) > 1 and bool((order.diff() == 1).all()):
        order = torch.randperm(len(clip), generator=stream)
    return replace(clip, frames=clip.frames[order.numpy()])


class SetLoader(PromptLoader):
    """Marks each batch with its set."""

    of = EvalSet()
    keeps_workers = True

    def __iter__(self) -> Iterator[PromptBatch]:
        try:
            for batch in super().__iter__():
                yield SetBatch(batch, self.of)
        finally:
            if not self.keeps_workers:
                self.close()
