"""CSV and TSV as spreadsheets save them, as a lazy sequence of records."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

from mmrl.utils.errors import RecordError

from ..layouts.damage import SPREADSHEET_ERROR
from ..layouts.fields import FIELDS, Columns, fold
from ..limits import MAX_RECORD_BYTES
from ..warn_once import warn_once
from .encoding import lines
from .indexed_file import IndexedRecords
from .literals import parse_literal

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_QUOTE_FIX = 'Close its quotes, and write a quote inside a quoted cell as "".'


class CsvRecords(IndexedRecords):
    """The header is the line, near the top, in which some separator yields the most known column names."""

    def __init__(self, name: Path, path: Path, columns: Columns) -> None:
        super().__init__(name, path)
        self.quotes_cells = False
        self.prompt_names, self.answer_names = columns.names("prompt"), columns.names("answer")
        self.text_or_chat = self.prompt_names | columns.names("response") | columns.names("rejected")
        self.kept_as_text = self.answer_names | columns.names("id") | columns.names("system")
        self.trained_on = self.text_or_chat | self.answer_names | columns.names("options") | columns.names("system")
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
        return csv.reader(text, **dialect)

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
        """A row whose quotes are broken is taken to be one line, so that it changes no other row."""
        row: list[tuple[int, tuple[int, bytes]]] = []  # the current row's lines, each with its number and offset
        again: deque[tuple[int, tuple[int, bytes]]] = deque()
        first_broken = None

        def feed() -> Iterator[str]:
            while line := again.popleft() if again else next(rest, None):
                row.append(line)
                yield line[1][1].decode("latin-1")

        def keep() -> bytes:
            data = b"".join(line for _, (_, line) in row)
            self.spans.extend((row[0][1][0], len(data), row[0][0], crc32(data)))
            return data

        with self.path.open("rb") as file:
            rest = islice(enumerate(lines(file), 1), header_line + 1, None)
            while True:
                try:
                    for cells in self._cells(feed()):
                        if row[1:] and self.separator == "\t" and len(self.header) > 2:
                            self._check_not_joined([line for _, (_, line) in row])
                        if any(cell.strip() for cell in cells):
                            data = keep()
                            self.quotes_cells = self.quotes_cells or data.startswith(b'"') or b'\t"' in data
                        row.clear()
                    break
                except csv.Error as error:
                    number, (_, line) = row[0]
                    if self.separator != "\t" and line.count(self.separator.encode()) < len(self.header) - 1:
                        raise RecordError(
                            f"{self.name}:{number}: this row cannot be read ({error}), so no later row can be found. "
                            + _QUOTE_FIX
                        ) from None
                    again.extendleft(reversed(row[1:]))
                    del row[1:]
                    keep()
                    row.clear()
                    first_broken = first_broken or number
        if first_broken and self._is_unquoted:
            warn_once(
                f"{self.name}:{first_broken}: no cell of this file is quoted, so this row's quotes are kept as text."
            )

    @property
    def _is_unquoted(self) -> bool:
        """Many programs write TSV with no quoting at all, so that a quote is only a character."""
        return self.separator == "\t" and not self.quotes_cells

    def _check_not_joined(self, row: list[bytes]) -> None:
        """A stray quote in one row may be closed by one in a later row."""
        if row[0].count(b"\t") == row[-1].count(b"\t") == len(self.header) - 1:
            raise csv.Error("a quote is not closed")

    def _cells(self, text: Any) -> Iterator[list[str]]:
        return self._rows(text, delimiter=self.separator, skipinitialspace=self.spaced, strict=True)

    def parse(self, text: str) -> Any:
        try:
            cells = next(self._cells(io.StringIO(text.replace("\r\n", "\n"), newline="\n")))
        except csv.Error:
            if not self._is_unquoted:
                raise RecordError(f"this row cannot be read, because of a stray quote. {_QUOTE_FIX}") from None
            cells = text.rstrip("\r\n").split("\t")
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
        is_option = len(name) == 1 and name.isupper()
        if cell[0] in "#E" and (is_option or fold(name) in self.trained_on) and SPREADSHEET_ERROR.fullmatch(cell):
            raise RecordError(
                f"its {name!r} is {cell}, a spreadsheet's error. Correct the formula. If that text is meant, "
                f'write the cell as ="{cell}".'
            )
        if fold(name) in self.answer_names and self.separator == ";" and re.fullmatch(r"-?\d+,\d+", cell):
            warn_once(
                f"{self.name} has answers that may hold a decimal comma. They stay as written: "
                "save the file with decimal points if they are numbers."
            )
        if is_option or fold(name) in self.kept_as_text or cell[0] + cell[-1] not in ("[]", "{}"):
            return cell
        value = parse_literal(cell)
        is_chat = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
        return value if is_chat or fold(name) not in self.text_or_chat else cell
