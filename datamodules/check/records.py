"""Loads and preprocesses every record as training would, without a model, and collects statistics."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from mmrl.records.sample import Sample
from mmrl.utils.errors import MMRLError, RecordError

from ..image import ImageDataModule
from ..mixing import Mixture
from ..prompts import PromptDataset
from ..samples import BadRecord
from ..warn_once import warn_once
from .probes import constants_for

# Longer ones seldom repeat, and are not counted.
_SHORT_ANSWER = 64
_MOST_ANSWERS = 100_000


@dataclass
class DatasetStats:
    """Problems and statistics of some records. Sizes are histograms, so that memory does not grow with the data."""

    records: int = 0
    problems: list[dict[str, str]] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    without_answer: int = 0
    image_sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    frame_sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    frame_counts: Counter[int] = field(default_factory=Counter)
    video_seconds: Counter[float] = field(default_factory=Counter)
    prompt_tokens: Counter[int] = field(default_factory=Counter)
    response_tokens: Counter[int] = field(default_factory=Counter)
    answers: Counter[str] = field(default_factory=Counter)
    warned: Counter[str] = field(default_factory=Counter)

    def add(self, other: "DatasetStats") -> None:
        for name, value in vars(other).items():
            mine = getattr(self, name)
            if isinstance(mine, Counter):  # its += would go over all that it holds
                mine.update(value)
            else:
                mine += value
                setattr(self, name, mine)
        if len(self.answers) > _MOST_ANSWERS:
            self.answers = Counter(dict(self.answers.most_common(_MOST_ANSWERS // 10)))


@dataclass
class _Inspector(Dataset[DatasetStats | MMRLError]):
    dataset: PromptDataset

    def __getitem__(self, indices: range) -> DatasetStats | MMRLError:
        if get_worker_info() is None:
            return self._inspect_all(indices)
        with warnings.catch_warnings(record=True) as caught:  # or each worker would give the same warning
            found = self._inspect_all(indices)
        if isinstance(found, DatasetStats):
            found.warned.update(str(each.message) for each in caught)
        return found

    def _inspect_all(self, indices: range) -> DatasetStats | MMRLError:
        found = DatasetStats(len(indices))
        for index in indices:
            sample = None
            try:
                sample = self.dataset.samples[index]
                self._inspect(sample, found)
            except RecordError as error:
                where = (
                    error.origin if isinstance(error, BadRecord) else sample.where if sample else f"record {index + 1}"
                )
                found.problems.append({"record": where, "message": str(error).removeprefix(f"{where}: ")})
            except MMRLError as error:  # a loader would bury its message in the worker's traceback
                return error
        return found

    def _inspect(self, sample: Sample, found: DatasetStats) -> None:
        sample, images, clips = self.dataset.load(sample)
        found.kinds[" and ".join(["images"] * bool(images) + ["videos"] * bool(clips)) or "text only"] += 1
        found.without_answer += sample.answer is None
        found.answers.update(each for each in sorted(constants_for(sample)) if len(each) <= _SHORT_ANSWER)
        found.image_sizes.update(image.size for image in images)
        found.frame_sizes.update((clip.frames.shape[2], clip.frames.shape[1]) for clip in clips)
        found.frame_counts.update(map(len, clips))
        found.video_seconds.update(round(clip.times[-1] - clip.times[0], 1) for clip in clips)
        if (preparer := self.dataset.preparer) is not None:
            # Without the limit first, so that the prompts that are over it are measured too.
            prompt = replace(preparer, max_prompt_tokens=None)(sample, images, clips)
            found.prompt_tokens[length := len(prompt)] += 1
            found.response_tokens.update(map(len, prompt.responses))
            if preparer.max_prompt_tokens is not None and length > preparer.max_prompt_tokens:
                preparer(sample, images, clips)


def open_dataset(data: ImageDataModule, split: str, preparer: Any) -> PromptDataset:
    """A split with each record once, whatever its weight."""
    samples = data._read(split)
    return data._dataset(samples.unweighted() if isinstance(samples, Mixture) else samples, preparer)


def inspect_records(dataset: PromptDataset, workers: int) -> Iterator[DatasetStats]:
    """The statistics of each chunk of records, in order."""
    total = len(dataset)
    size = min(64, 1 + total // (16 * max(1, workers)))
    chunks: Sequence[range] = [range(start, min(total, start + size)) for start in range(0, total, size)]
    for found in DataLoader(
        _Inspector(dataset),
        batch_size=None,
        sampler=chunks,
        collate_fn=_unchanged,
        num_workers=min(workers, total),
        generator=torch.Generator(),
    ):
        if isinstance(found, MMRLError):
            raise found
        for message in found.warned:
            warn_once(message)
        yield found


def _unchanged(found: Any) -> Any:
    return found
