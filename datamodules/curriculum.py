"""Orders training in stages, by a score for each record."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.records.sample import Sample
from mmrl.utils.errors import ConfigError, RecordError, at_least_one, require, suggestion
from mmrl.utils.formats import check_format
from mmrl.utils.seeds import generator

from .layouts.fields import Columns, Fields, as_number, fold
from .readers.resolve import find_records

# A table's header is found by its prompt column, so the id stands in for that.
_COLUMNS = Columns({"prompt": "id"})


@dataclass
class Curriculum:
    """An epoch goes through equal stages, from the lowest scores to the highest, and shuffles within each.

    Args:
        file: Scores by ``id``, as ``mmrl difficulty`` writes them, or your own table. Default: the records' own column.
        by: The column that holds the score.
        stages: How many there are. Equal scores are split between two at random, by the run's seed.
        descending: Start from the highest scores, as for pass_rate.
        repeats: Times that an epoch goes through a stage before the next.
    """

    file: str | None = None
    by: str = "semantic_entropy"
    stages: int = 2
    descending: bool = False
    repeats: int = 1

    def __post_init__(self) -> None:
        at_least_one(**{"curriculum.stages": self.stages, "curriculum.repeats": self.repeats})


class Stages:
    """A curriculum over one dataset. Making it reads every record.

    Args:
        curriculum: The options.
        samples: The training records.
        skip_bad: Whether a record without a score comes last, with a warning. Otherwise it is an error.
        encoding: That of the file of scores.
    """

    def __init__(self, curriculum: Curriculum, samples: Sequence[Sample], skip_bad: bool, encoding: str | None) -> None:
        require(
            curriculum.stages <= len(samples),
            f"curriculum.stages is {curriculum.stages}, but there are {len(samples)} training records. Lower it.",
        )
        self.curriculum = curriculum
        scores = _scores(curriculum, samples, skip_bad, encoding) * (-1 if curriculum.descending else 1)
        self._levels = scores.nan_to_num(math.inf).unique(return_inverse=True)[1]
        if not self._levels.any():
            warnings.warn(f"Every record has the same {curriculum.by}, so the stages are random.", stacklevel=1)

    def arrange(self, order: Int[Tensor, "place"], seed: int) -> Int[Tensor, "place"]:
        """These records stage by stage, and within a stage as they came. A record's stage is the same in each epoch."""
        count = len(self._levels)
        drawn = torch.randperm(count, generator=generator(seed, "curriculum"))
        rank = drawn[self._levels[drawn].argsort(stable=True)].argsort()
        stage = rank * self.curriculum.stages // count
        return order[stage[order].argsort(stable=True)]

    def describe(self) -> str:
        """The same for curricula that give the same order. It is stored in checkpoints."""
        digest = sha256(self._levels.numpy().tobytes()).hexdigest()[:16]
        return f"{self.curriculum.stages} stages of {self.curriculum.repeats} repeat(s) by the scores {digest}"


def record_checksum(sample: Sample) -> str:
    """An id may be only a record's number, so this shows whether a score is still that record's."""
    return "r" + sha256(ascii((sample.question, sample.answer)).encode()).hexdigest()[:8]  # text, even to a spreadsheet


def _scores(
    curriculum: Curriculum, samples: Sequence[Sample], skip_bad: bool, encoding: str | None
) -> Float[Tensor, "record"]:
    """NaN for a record that has none."""
    file, by = curriculum.file, curriculum.by
    table = None if file is None else _read_table(file, encoding)
    scores, unscored, used = [math.nan] * len(samples), {}, set()
    columns: dict[str, None] = {}
    for index, sample in _readable(samples, skip_bad):
        where, row = (sample.where, sample.columns) if table is None else table.get(sample.id, ("", {}))
        fields = Fields(row, _COLUMNS)
        require(
            table is None or fields.get("record_checksum") in (None, record_checksum(sample)),
            f"{where} is the score of another record than {sample.where}, whose question or answer differs. "
            "Run `mmrl predict` on the training records as they are now, and then `mmrl difficulty`.",
        )
        used.add(sample.id)
        columns |= dict.fromkeys(map(str, row))
        if (value := fields.get(fold(by))) is None:
            unscored[sample.where] = sample.id
        elif isinstance(score := as_number(value), Real) and math.isfinite(score):
            scores[index] = float(score)
        else:
            raise RecordError(f"{where}: its {by} is {value!r:.60}, but a curriculum needs a number. Correct it.")
    if table is not None:
        require(
            not used.isdisjoint(table),
            f"No id in {file}, such as {next(iter(table))!r}, is that of a training record, such as "
            f"{min(used, default='')!r}. Score the training records, with the same columns and list of datasets.",
        )
        if spare := [where for name, (where, _) in table.items() if name not in used]:
            warnings.warn(f"{len(spare):,} score(s) belong to no training record, such as {spare[0]}.", stacklevel=1)
    require(
        not all(map(math.isnan, scores)),
        f"For the curriculum, {file or 'the training data'} has no values in a column {by!r}.{suggestion(by, columns)} "
        f"Set --data.curriculum.by to one of {', '.join(columns)[:300] or 'its columns'}, or --data.curriculum.file.",
    )
    if unscored:
        problem = f"{next(iter(unscored))}: it has no {by}{f' in {file}' * bool(file)}, which the curriculum needs"
        problem += f", nor have {len(unscored) - 1:,} more record(s)." if len(unscored) > 1 else "."
        if not skip_bad:
            raise RecordError(f"{problem} Score every record, or set --data.on_bad_record skip to put such ones last.")
        warnings.warn(f"{problem} Such records come last.", stacklevel=1)
    return torch.tensor(scores, dtype=torch.float64)


def _readable(samples: Sequence[Sample], skip_bad: bool) -> Iterator[tuple[int, Sample]]:
    for index in range(len(samples)):
        try:
            yield index, samples[index]
        except RecordError:
            if not skip_bad:  # otherwise the loader names it
                raise


def _read_table(file: str, encoding: str | None) -> dict[str, tuple[str, Mapping[str, Any]]]:
    """Each row by its id, with where it stands."""
    require(os.path.isfile(os.path.expanduser(file)), f"There is no file {file}. Write it with `mmrl difficulty`.")
    try:
        ((rows, _),) = find_records(file, _COLUMNS, encoding)
    except RecordError as error:
        if "has no header" not in str(error):
            raise
        raise ConfigError(f"{file} has no column `id`. Give it a header, such as id,difficulty.") from None
    require(len(rows) > 0, f"{file} has no scores. Write it with `mmrl difficulty`.")
    table: dict[str, tuple[str, Mapping[str, Any]]] = {}
    for index in range(len(rows)):
        where = rows.origin(index)
        try:
            row = rows[index]
            fields = Fields(row if isinstance(row, Mapping) else {}, _COLUMNS)
            name, version = fields.get("id"), as_number(fields.get("format_version"))
        except RecordError as error:
            raise RecordError(f"{where}: {error}") from None
        require(name is not None, f'{where}: it has no id. Write it as {{"id": "17", "difficulty": 0.5}}.')
        check_format(int(version) if isinstance(version, int | float) else 1, file)
        if (name := str(name)) in table:
            raise RecordError(f"{where}: the id {name!r} is at {table[name][0]} too. Keep one score for each.")
        table[name] = f"{where} (id {name!r:.100})", row
    return table
