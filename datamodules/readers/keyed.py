"""JSON in which the questions lie within other objects, as some benchmarks ship them."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmrl.utils.errors import RecordError

from ..layouts.fields import Columns, fold
from .json_file import JsonRecords

Found = Iterator[tuple[str, Any]]


class KeyedRecords:
    """Such a file cannot be indexed by its lines, so its records are kept in memory."""

    def __init__(self, file: JsonRecords, found: Found) -> None:
        self.name, self.path, self.spans = file.name, file.path, file.spans
        self.found = list(found)

    def __len__(self) -> int:
        return len(self.found)

    def origin(self, index: int) -> str:
        return f"{self.name}, at {self.found[index][0]}"

    def __getitem__(self, index: int) -> Any:
        return self.found[index][1]


def unnested(file: JsonRecords, columns: Columns) -> JsonRecords | KeyedRecords:
    """The file itself, unless its first value holds records instead of being one."""

    def is_record(value: Any) -> bool:
        return isinstance(value, Mapping) and not columns.names("prompt").isdisjoint(map(fold, value))

    def holds_records(value: Any) -> bool:
        return isinstance(value, list) and any(map(is_record, value))

    try:
        top = file[0] if len(file) else None
    except RecordError:
        return file
    if not isinstance(top, Mapping) or is_record(top):
        return file
    if holds_records(top.get("questions")):
        return KeyedRecords(file, _by_video(file))
    if len(file) > 1 or file.is_array or not all(isinstance(value, Mapping) for value in top.values()):
        return file
    if any(map(is_record, top.values())):  # MathVista's, by id
        return KeyedRecords(file, ((repr(key), _with_id(record, key)) for key, record in top.items()))
    if any(holds_records(questions) for categories in top.values() for questions in categories.values()):
        return KeyedRecords(file, _by_clip_and_category(top))
    return file


def _with_id(record: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return record if {"id", "pid"} & set(map(fold, record)) else {**record, "id": key}


def _by_clip_and_category(top: Mapping[str, Any]) -> Found:
    """TempCompass's."""
    for clip, categories in top.items():
        for category, questions in categories.items():
            yield from _each(questions, {"video_id": clip, "dim": category}, f"{clip!r}, {category!r}")


def _by_video(file: JsonRecords) -> Found:
    """Video-MME's, in which each video has its ``questions``."""
    for index in range(len(file)):
        try:
            video = file[index]
        except RecordError as error:
            raise RecordError(f"{file.origin(index)}: {error}") from None
        shared = dict(video) if isinstance(video, Mapping) else {}
        yield from _each(shared.pop("questions", video), shared, f"entry {index + 1}")


def _each(questions: Any, shared: dict[str, Any], where: str) -> Found:
    for number, each in enumerate(questions if isinstance(questions, list) else [questions], 1):
        yield f"{where}, question {number}", shared | dict(each) if isinstance(each, Mapping) else each
