"""A dataset as a lazy sequence of samples."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrl.records.sample import Sample
from mmrl.utils.errors import ConfigError, RecordError, require, suggestion

from .layouts.convert import to_sample
from .layouts.fields import Columns, Fields, fold
from .layouts.shard import Shard
from .media.locate import MediaResolver
from .readers.resolve import Records, find_records

if TYPE_CHECKING:
    from datasets import Dataset


class LazySamples(Sequence[Sample]):
    """Reads and checks a record each time it is asked for, so that a dataset of any size costs little memory."""

    def read(self, index: int) -> Sample:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return [self.read(each) for each in index] if isinstance(index, range) else self.read(index)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.read, range(len(self)))


class BadRecord(RecordError):
    """A ``RecordError`` whose message starts with the record's origin, and that keeps the two parts."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(origin, problem)
        self.origin, self.problem = origin, problem

    def __str__(self) -> str:
        return f"{self.origin}: {self.problem}"


class Samples(LazySamples):
    """The records of one dataset, shard after shard."""

    def __init__(self, shards: list[tuple[Records, MediaResolver]], columns: Columns, **options: Any) -> None:
        self.shards, self.columns = shards, columns
        self._settings = [Shard(records, media, **options) for records, media in shards]
        self.starts = list(accumulate((len(records) for records, _ in shards), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def _locate(self, index: int) -> tuple[Records, Shard, int]:
        shard = bisect_right(self.starts, index) - 1
        return self.shards[shard][0], self._settings[shard], index - self.starts[shard]

    def _fields(self, index: int) -> Fields:
        records, _, place = self._locate(index)
        if not isinstance(record := records[place], Mapping):
            raise RecordError('a record must be an object, such as {"problem": "...", "answer": "..."}.')
        return Fields(record, self.columns)

    def read(self, index: int) -> Sample:
        records, shard, place = self._locate(index)
        origin = records.origin(place)
        try:
            fields = self._fields(index)
            try:
                sample = to_sample(fields, shard)
            finally:  # a layout may find the id, and an error should name it too
                own_id = fields.find("id")[1]
                origin += "" if own_id is None else f" (id {own_id!r:.100})"
        except RecordError as error:
            raise BadRecord(origin, str(error)) from None
        sample.id, sample.origin = str(index + 1 if own_id is None else own_id), origin
        return sample

    def check_mapping(self, name: str) -> None:
        """A misspelt column would otherwise read as one that is empty in every record."""
        missing = {role: column for role, column in self.columns.mapping.items() if column is not None}
        seen: dict[str, None] = {}
        for index in chain(evenly_spaced(len(self), 100), range(len(self))):
            if not missing:
                return
            try:
                fields = self._fields(index)
                missing = {role: column for role, column in missing.items() if not fields.has(fold(column))}
            except RecordError:
                continue
            seen |= dict.fromkeys(map(str, fields.record))
        for role, column in missing.items():
            raise ConfigError(
                f"columns maps {role} to {column!r}, but no record of {name} has that column."
                f"{suggestion(column, seen)} They have {', '.join(seen)[:300]}."
            )


def evenly_spaced(total: int, most: int) -> list[int]:
    """Up to ``most`` evenly spaced indices, from 0."""
    return [index * total // min(total, most) for index in range(min(total, most))]


def read_samples(
    path: "str | os.PathLike[str] | Dataset | Sequence[Mapping[str, Any]]",
    media_root: str | os.PathLike[str] | None = None,
    *,
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    fetch_urls: bool = False,
    answer_index_base: int | None = None,
    continue_final_message: bool = False,
) -> Sequence[Sample]:
    """A dataset as a lazy sequence of samples, with its layout found from its fields. Media are not decoded.

    Args:
        path: A JSONL, JSON, parquet, Arrow, CSV or TSV file, a folder or glob of them, a saved dataset, a Hugging Face
            dataset as ``name@split``, a built-in one such as ``builtin:digits@train``, a ``datasets.Dataset``, or
            a list of dicts.
        media_root: Where relative media paths start. Default: the file's folder, or else the working folder.
        columns: Your own column for each role that has one, such as ``{"prompt": "query", "answer": "label"}``.
        encoding: The encoding of a text file that has no byte-order mark and is not in UTF-8.
        fetch_urls: Let media be URLs. A DataModule with the same option downloads them.
        answer_index_base: Where the answer to a multiple-choice question is a bare number, the first option's: 0 or 1.
        continue_final_message: Have the model go on from an assistant turn that closes a prompt.
    """
    name, mapped = os.fspath(path) if isinstance(path, str | os.PathLike) else "the dataset", Columns(columns)
    root = None if media_root is None else Path(media_root).expanduser()
    require(root is None or os.path.isdir(root), f"media_root is {root}, which is not a folder. Correct its path.")
    shards = find_records(path, mapped, encoding)
    samples = Samples(
        [(each, MediaResolver((root or base).absolute(), fetch_urls, root is None)) for each, base in shards],
        mapped,
        answer_index_base=answer_index_base,
        continue_final_message=continue_final_message,
    )
    require(len(samples) > 0, f"{name} has no records.")
    samples.check_mapping(name)
    return samples
