"""CSV and TSV as spreadsheets save them, as a lazy sequence of records."""

import ast
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

from mmrl.utils.errors import RecordError

from ..layouts.fields import FIELDS, Columns, fold
from ..limits import MAX_RECORD_BYTES
from ..warn_once import warn_once
from .encoding import lines
from .indexed_file import IndexedRecords
from .json_file import parse_json

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'


class CsvRecords(IndexedRecords):
    """The header is the line, near the top, in which some separator yields the most known column names."""

    def __init__(self, name: Path, path: Path, columns: Columns) -> None:
        super().__init__(name, path)
        self.quoting: Any = csv.QUOTE_MINIMAL
        self.prompt_names, self.answer_names = columns.names("prompt"), columns.names("answer")
        self.text_or_chat = self.prompt_names | columns.names("response") | columns.names("rejected")
        self.kept_as_text = self.answer_names | columns.names("id")
        with path.open("rb") as file:
            top = [line.decode(errors="replace") for _, line in islice(lines(file), _TITLE_LINES)]
        if not "".join(top).strip():
            return
        header_line, self.separator, self.header = self._find_header(top, columns)
        twice = [name for name, count in Counter(self.header).items() if name and count > 1]
        if twice:
            raise RecordError(f"{name}:{header_line + 1}: two columns are named {twice[0]!r}. Rename one.")
        self._index(header_line)

    def _rows(self, text: Any, **dialect: Any) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        return csv.reader(text, quoting=self.quoting, **dialect)

    def _find_header(self, top: list[str], columns: Columns) -> tuple[int, str, list[str]]:
        known = set().union(*map(columns.names, FIELDS))
        stated = re.fullmatch(r'"?sep=([^\r\n" ])"?\s*', top[0])  # Excel's way to name the separator
        found = []
        for number, line in enumerate(top):
            for separator in stated[1] if stated else _SEPARATORS:
                text = line[:100_000].replace("\r", "")
                cells = [
                    cell.strip() for cell in next(self._rows([text], delimiter=separator, skipinitialspace=True), [])
                ]
                names = set(map(fold, cells))
                if names & self.prompt_names or names >= {"chosen", "rejected"}:
                    found.append((len(names & known), len(cells), -number, separator, cells))
        if not found:
            raise RecordError(
                f"{self.name} has no header with a prompt column in its first {_TITLE_LINES} lines; it starts with "
                f"{''.join(top).strip()[:80]!r}. Name that column {' or '.join(sorted(self.prompt_names))}, "
                "or map it: --data.columns '{prompt: NAME}'."
            )
        *_, place, separator, cells = max(found, key=lambda each: each[:3])
        # As in `problem, "a, b", answer`, which is typed by hand.
        self.spaced = separator != "\t" and f"{separator} " in top[-place]
        return -place, separator, cells

    def _index(self, header_line: int) -> None:
        last_line = header_line + 1

        def feed(file: Any) -> Iterator[str]:
            nonlocal last_line
            for offset, line in islice(lines(file), header_line + 1, None):
                if not pending:
                    pending.extend((offset, 0, last_line + 1, 0))
                pending[1], pending[3] = offset + len(line) - pending[0], crc32(line, pending[3])
                last_line += 1
                yield line.decode("latin-1")

        pending: list[int] = []  # the span of the current row, which may have several lines
        with self.path.open("rb") as file:
            try:
                for cells in self._cells(feed(file)):
                    if any(cell.strip() for cell in cells):
                        self.spans.extend(pending)
                    pending.clear()
            except csv.Error as error:
                if self.separator != "\t" or self.quoting == csv.QUOTE_NONE:
                    raise RecordError(
                        f"{self.name}:{pending[2]}: this row cannot be read ({error}), so no later row can be found. "
                        'Close its quotes, and write a quote inside a quoted cell as "".'
                    ) from None
                # Many programs write TSV with no quoting at all, so that a quote is only a character.
                self.quoting = csv.QUOTE_NONE
                del self.spans[:]
                self._index(header_line)

    def _cells(self, text: Any) -> Iterator[list[str]]:
        return self._rows(text, delimiter=self.separator, skipinitialspace=self.spaced, strict=True)

    def parse(self, text: str) -> Any:
        cells = next(self._cells(io.StringIO(text.replace("\r\n", "\n"), newline="\n")))
        if any(cell.strip() for cell in cells[len(self.header) :]):
            raise RecordError(
                f"this row has {len(cells)} cells, but the header has {len(self.header)}. "
                f"Put a cell that holds {self.separator!r} in double quotes."
            )
        if [fold(cell.removeprefix("\ufeff")) for cell in cells] == list(map(fold, self.header)):
            raise RecordError("this row repeats the header, as when files are joined end to end. Remove it.")
        if len(cells) == 1 < sum(map(bool, self.header)):  # or a note under the table would be trained on
            raise RecordError(
                f"this row has 1 cell, {cells[0]!r:.40}, but the header has {len(self.header)}. Remove it if it is "
                f"a note. If it is a record, separate its cells with {self.separator!r}, even the empty ones."
            )
        cells += [""] * (len(self.header) - len(cells))
        return {name: self._value(name, cell) for name, cell in zip(self.header, cells, strict=False) if name}

    def _value(self, name: str, cell: str) -> Any:
        """A cell stays text, so that 007 stays 007, unless it holds a list or an object."""
        cell = cell.strip(" \xa0")  # a spreadsheet does not show them
        if protected := re.fullmatch(r'="([^"]*)"', cell):  # Excel's way to keep leading zeros
            return protected[1]
        if not cell.strip():
            return None
        if fold(name) in self.answer_names and self.separator == ";" and re.fullmatch(r"-?\d+,\d+", cell):
            warn_once(
                f"{self.name} has answers that may hold a decimal comma. They stay as written: "
                "save the file with decimal points if they are numbers."
            )
        if fold(name) in self.kept_as_text or cell[0] + cell[-1] not in ("[]", "{}"):
            return cell
        value = _structure(cell)
        is_chat = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
        return value if is_chat or fold(name) not in self.text_or_chat else cell


def _structure(cell: str) -> Any:
    """JSON, or a Python literal as pandas writes them. Nothing is evaluated."""
    try:
        return parse_json(cell)
    except RecordError:
        raise
    except ValueError:
        pass
    if len(cell) > 2**20:  # Python's parser takes far more memory than its input
        return cell
    # NumPy prints a list of texts without commas, which Python would read as one joined text.
    texts = re.findall(_QUOTED, cell) if re.fullmatch(rf"\[(?:(?:{_QUOTED})\s*)+\]", cell) else None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(f"[{','.join(texts)}]" if texts else cell)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) else cell
