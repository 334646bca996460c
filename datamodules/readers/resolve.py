"""From a dataset's name to the readers of its files."""

import glob
import os
import re
from pathlib import Path
from typing import Any, Protocol

from mmrl.utils.errors import ConfigError, RecordError, brief, require

from ..digits import DigitOrder, Digits
from ..layouts.fields import Columns
from ..sheets import DigitRow, DigitRowZooms, RedDigit
from .arrow import ArrowRecords
from .csv_file import CsvRecords
from .encoding import as_utf8
from .hub import DatasetRecords, is_saved_dataset, load_dataset
from .in_memory import ListRecords
from .json_file import JsonRecords
from .keyed import unnested

_BUILT_IN: dict[str, Any] = {
    "builtin:digits": Digits,
    "builtin:digit-order": DigitOrder,
    "builtin:red-digit": RedDigit,
    "builtin:digit-row": DigitRow,
    "builtin:digit-row-zooms": DigitRowZooms,
}
_JSON = (".jsonl", ".ndjson", ".json")
_FILE_TYPES = (*_JSON, ".parquet", ".arrow", ".csv", ".tsv")
_NOT_RECORDS = ("dataset_info.json", "dataset_infos.json", "state.json")
_SPLITS = {"train": "train|training", "validation": "val|valid|validation|dev", "test": "test|testing|eval"}
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the data. Run `git lfs pull`.",
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV UTF-8.",
}


class Records(Protocol):
    """Raw records, read on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...

    def origin(self, index: int) -> str:
        """How an error message names a record."""


def find_records(reference: Any, columns: Columns, encoding: str | None) -> list[tuple[Records, Path]]:
    """Each shard of a dataset, with the folder where its relative media paths start."""
    if isinstance(reference, list | tuple):
        return [(ListRecords(reference), Path())]
    if not isinstance(reference, str | os.PathLike):
        require(hasattr(reference, "format"), f"A {type(reference).__name__} is not one dataset. Give one split of it.")
        return [(DatasetRecords(reference, "the dataset"), Path())]
    name, split = os.path.expanduser(reference), ""
    if not os.path.exists(name) and (marked := re.fullmatch(r"(.+)@([^/@]*)", name)):
        name, split = marked.groups()
    if name.startswith("builtin:"):
        require(name in _BUILT_IN, f"There is no dataset {name!r}. Use one of {', '.join(_BUILT_IN)}.")
        return [(_BUILT_IN[name](split), Path())]
    require("://" not in name, f"{reference} is a URL. Download the file, and give its path.")
    require(bool(name.strip()), "A dataset's name is empty. Give a file, a folder or name@split.")
    path = Path(name)
    if os.path.isdir(path):
        if files := _shards(path, split):
            return [
                (_open(file, columns, encoding), path if file.parent.name == "data" else file.parent) for file in files
            ]
        return [(load_dataset(name, "", split), path)]
    if os.path.exists(path) or glob.has_magic(name) or _suffix(path) in _FILE_TYPES:
        # EasyR1's configs put @train after every file.
        require(split in ("", "train"), f"Files are read whole, so {name} has no split {split!r}. Leave @{split} out.")
        matches = [path] if os.path.exists(path) else map(Path, glob.glob(name, recursive=True))
        files = _in_order([file for file in matches if file.is_file()])
        require(bool(files), f"The data file {name} does not exist, or is not a plain file. Correct its path.")
        return [(_open(file, columns, encoding), file.parent) for file in files]
    name, _, subset = name.partition(":")
    require(
        os.path.isdir(name) or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None,
        f"There is no file or folder {name}. Correct its path.",
    )
    return [(load_dataset(name, subset, split), Path(name) if os.path.isdir(name) else Path())]


def _suffix(file: Path) -> str:
    return os.path.splitext(file.name.lower().removesuffix(".gz"))[1]


def _in_order(files: list[Path]) -> list[Path]:
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


def _split_of(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((split for word in words for split, names in _SPLITS.items() if word in names.split("|")), None)


def _shards(folder: Path, split: str) -> list[Path]:
    """The data files of one split, or none if the folder is for ``datasets`` to read."""
    card = folder / "README.md"
    if is_saved_dataset(folder) or "[" in split or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return []
    # Not every folder below is searched, since one may hold a million images.
    inner = [each for each in folder.iterdir() if (each.name == "data" or _split_of(each.name)) and each.is_dir()]
    files = [
        Path(entry)
        for place in (folder, *inner)
        for entry in os.scandir(place)
        if entry.name.lower().removesuffix(".gz").endswith(_FILE_TYPES)
        and entry.name not in _NOT_RECORDS
        and not entry.name.startswith((".", "~$"))
    ]
    require(bool(files), f"The folder {folder} has no data file. mmrl reads {', '.join(_FILE_TYPES)}.")
    splits = {file: _split_of(str(file.relative_to(folder))) for file in files}
    names = ", ".join(name for name in _SPLITS if name in splits.values())
    if split:
        usual = next((name for name, words in _SPLITS.items() if split in words.split("|")), None)
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        files = [
            file
            for file in files
            if (
                (splits[file] if names else "train") == usual
                if usual
                else word.search(str(file.relative_to(folder)).lower())
            )
        ]
        require(bool(files), f"No file in {folder} is named for the split {split!r}. It has {names or 'no splits'}.")
    else:
        require(
            len(set(splits.values())) == 1,
            f"{folder} has the splits {names}{', and other files' * (None in splits.values())}. "
            f"Choose one: {folder}@SPLIT, or give a pattern such as '{folder}/*{_suffix(files[0])}'.",
        )
    kinds = sorted(set(map(_suffix, files)))
    require(
        len(kinds) == 1,
        f"{folder} has {' and '.join(kinds)} files, which may be copies of each other. "
        f"Give a pattern, such as '{folder}/*{kinds[0]}'.",
    )
    return _in_order(files)


def _open(file: Path, columns: Columns, encoding: str | None) -> Records:
    try:
        with file.open("rb") as opened:
            head = opened.read(64)
        for magic, problem in _NOT_DATA.items():
            if head.startswith(magic):
                raise RecordError(f"{file} {problem}")
        suffix = _suffix(file)
        if suffix in (".parquet", ".arrow") or head.startswith(b"PAR1"):
            return ArrowRecords(file, is_parquet=suffix != ".arrow")
        text = as_utf8(file, encoding)
        with text.open("rb") as opened:
            head = opened.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
        if b"\0" in head[:4]:
            raise RecordError(f"{file} is not text. Save it as UTF-8, or name its encoding with --data.encoding.")
        if suffix in _JSON or (head.startswith((b"{", b"[")) and suffix not in _FILE_TYPES):
            return unnested(JsonRecords(file, text), columns)
        return CsvRecords(file, text, columns)
    except OSError as error:
        raise ConfigError(f"Cannot read the data file {file} ({brief(error)}). Check its permissions.") from error
