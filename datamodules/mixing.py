"""Several datasets as one."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmrl.records.sample import Sample
from mmrl.utils.errors import require, suggestion

from .layouts.fields import Columns, fold
from .layouts.templates import PromptFormatter
from .samples import LazySamples, read_samples

_TEXT_KEYS = ("path", "media_root", "encoding", "system_prompt", "prompt_template")
_KEYS = (*_TEXT_KEYS, "weight", "columns", "answer_index_base", "continue_final_message")
_MAX_EPOCH_RECORDS = 100_000_000


class Mixture(LazySamples):
    """Datasets in a fixed interleaving. Shuffling is the loader's work.

    With weights, each dataset's share of an epoch is its share of the weights. The epoch is just long enough to hold
    every record, so none is left out, and the datasets that run short are repeated.
    """

    def __init__(
        self, parts: list[Sequence[Sample]], weights: list[float] | None, formatters: list[PromptFormatter]
    ) -> None:
        self.parts, self.formatters = parts, formatters
        self.counts = [len(part) for part in parts]
        if weights:
            scale = max(count / weight for count, weight in zip(self.counts, weights, strict=True))
            require(
                scale * sum(weights) <= max(_MAX_EPOCH_RECORDS, sum(self.counts)),
                f"The weights {weights} would make an epoch of over {_MAX_EPOCH_RECORDS:,} records. Bring them closer.",
            )
            self.counts = [round(scale * weight) for weight in weights]

    def __len__(self) -> int:
        return sum(self.counts)

    def unweighted(self) -> "Mixture":
        """The same records, none repeated."""
        return Mixture(self.parts, None, self.formatters)

    def read(self, index: int) -> Sample:
        # Each dataset takes evenly spaced places from those that the earlier ones have left.
        total = len(self)
        for number, count in enumerate(self.counts):
            taken = index * count // total
            if (index + 1) * count // total > taken:
                return self._from(number, taken)
            index, total = index - taken, total - count
        raise IndexError(index)

    def _from(self, number: int, index: int) -> Sample:
        part = self.parts[number]
        rounds, rest = divmod(self.counts[number], len(part))
        whole = rounds * len(part)
        # The last, partial round is spread over the dataset, since files are often sorted by topic.
        sample = part[index % len(part) if index < whole else (index - whole) * len(part) // rest]
        return self.formatters[number](replace(sample, id=f"{number + 1}/{sample.id}" if self.parts[1:] else sample.id))


def open_split(source: Any, split: str, **defaults: Any) -> Sequence[Sample]:
    """A split as the user gave it: a name, a list of names and of dicts that describe one, records, or samples."""
    if isinstance(source, str | os.PathLike) or hasattr(source, "with_format"):
        return read_samples(source, **defaults)
    source = [source] if isinstance(source, Mapping) else source
    require(len(source) > 0, f"{split} is an empty list. Give it a dataset.")
    if not isinstance(source, list | tuple) or isinstance(source[0], Sample):
        return source
    if _is_record(source[0], Columns(defaults.get("columns"))):
        return read_samples(source, **defaults)
    entries = [dict(entry) if isinstance(entry, Mapping) else {"path": entry} for entry in source]
    for entry in entries:
        _check(entry, split)
    weights = [entry.pop("weight", None) for entry in entries]
    require(
        weights.count(None) in (0, len(weights)),
        f"Only some datasets in {split} have a weight. Give each one, or none.",
    )
    formatters = [PromptFormatter(e.pop("system_prompt", None), e.pop("prompt_template", None)) for e in entries]
    parts = [read_samples(**{**defaults, **entry}) for entry in entries]
    return Mixture(parts, None if None in weights else weights, formatters)


def _is_record(entry: Any, columns: Columns) -> bool:
    """Whether a dict is a record, and does not describe a dataset. Either may have a ``path``."""
    names = set(map(fold, entry)) if isinstance(entry, Mapping) else set()
    return bool(names) and (names.isdisjoint(_KEYS) or not names.isdisjoint(columns.names("prompt")))


def _check(entry: dict[str, Any], split: str) -> None:
    for key, value in entry.items():
        require(
            key in _KEYS,
            f"A dataset in {split} has the key {key!r}.{suggestion(str(key), _KEYS)} It may have {', '.join(_KEYS)}.",
        )
        require(
            key not in _TEXT_KEYS
            or isinstance(value, str | os.PathLike | None)
            or (key == "path" and (isinstance(value, list | tuple) or hasattr(value, "with_format"))),
            f"A dataset in {split} has {value!r:.60} as its {key}, which must be text.",
        )
    require(
        entry.get("path") is not None,
        f"A dataset in {split} has no path. Write it as {{path: a.jsonl, weight: 2}}, or as the path alone.",
    )
    if (weight := entry.get("weight")) is not None:
        require(split == "train", f"Each record of {split} counts once, so its datasets take no weight. Remove it.")
        require(
            isinstance(weight, int | float) and 0 < weight < math.inf,
            f"The weight of {entry['path']!s:.200} must be a number above 0, got {weight!r}.",
        )
