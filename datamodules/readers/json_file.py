"""JSON Lines, or one JSON array, as a lazy sequence of records."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

from mmrl.utils.errors import RecordError

from ..limits import MAX_NESTING, MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE
from .encoding import CHUNK, lines
from .indexed_file import IndexedRecords

_BETWEEN = re.compile(r"[ \t\r\n,]*")
_BACKSLASH_FIX = r"In JSON each backslash is doubled, as in \\sqrt."


class WrittenFloat(float):
    """A number such as 1.50, which as an answer must keep its last digit."""

    text: str


def _float(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    written = WrittenFloat(value)
    written.text = text
    return written


_DECODER = json.JSONDecoder(parse_float=_float, strict=False)
_SCANNER = json.JSONDecoder(parse_float=len, parse_int=len, strict=False)


def parse_json(text: str) -> Any:
    """As ``json.loads``, within the limit on nesting."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            )
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if level:
            raise RecordError(TOO_DEEP)
    return value


class JsonRecords(IndexedRecords):
    """The contents decide between the forms, since either is often saved under the other's suffix."""

    def __init__(self, name: Path, path: Path) -> None:
        super().__init__(name, path)
        with path.open("rb") as file:
            head = file.read(CHUNK).removeprefix(codecs.BOM_UTF8).lstrip()
            file.seek(0)
            first, _, rest = head.partition(b"\n")
            self.is_array = head.startswith(b"[") and not (first.rstrip().endswith(b"]") and rest.lstrip()[:1] == b"{")
            if self.is_array or first.strip() == b"{":
                self._index_values(file)
            else:
                for number, (start, line) in enumerate(lines(file), 1):
                    if line.removeprefix(codecs.BOM_UTF8).strip():
                        self.spans.extend((start, len(line), number, crc32(line)))

    def _index_values(self, file: BinaryIO) -> None:
        """Find the items of an array, or objects that are spread over lines, holding only a window of the file."""
        # In Latin-1 a character is a byte, so places in the window are offsets in the file.
        window, offset, line = file.read(CHUNK).decode("latin-1"), 0, 1
        at = window.index("[" if self.is_array else "{") + self.is_array
        counted, closed = 0, not self.is_array
        while True:
            at = _BETWEEN.match(window, at).end()  # type: ignore[union-attr]
            line, counted = line + window.count("\n", counted, at), at
            if window.startswith("]", at) and not closed:
                at, closed = at + 1, True
                continue
            if self.is_array and closed and at < len(window):
                raise RecordError(f"{self.name}:{line}: text follows the end of the array. Keep one array in a file.")
            failure = None
            try:
                end = _SCANNER.raw_decode(window, at)[1]
            except RecursionError:
                raise RecordError(f"{self.name}:{line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                failure, end = error, len(window)
            if end == len(window):  # the value may go on past the window
                stops_early = failure and failure.pos < end - 16 and not failure.msg.startswith("Unterminated")
                if not stops_early and end - at > MAX_RECORD_BYTES:
                    raise RecordError(f"{self.name}:{line}: {TOO_LARGE}")
                if not stops_early and (more := file.read(max(CHUNK, end - at))):
                    window, offset, at, counted = window[at:] + more.decode("latin-1"), offset + at, 0, 0
                    continue
                if at == end and closed:
                    return
                if failure:
                    line += window.count("\n", at, failure.pos)
                    cause = failure.msg if stops_early else "it ends too soon"
                    raise RecordError(
                        f"{self.name}:{line}: the JSON is broken here ({cause}), "
                        "so no later record can be found. "
                        + (_BACKSLASH_FIX if "Invalid \\" in cause else "Correct it, or download the file again.")
                    )
            self.spans.extend((offset + at, end - at, line, crc32(window[at:end].encode("latin-1"))))
            at = end

    def origin(self, index: int) -> str:
        # An array is often all on one line.
        return super().origin(index) + (f", record {index + 1}" if self.is_array else "")

    def parse(self, text: str) -> Any:
        try:
            # Files that were joined end to end have a byte-order mark at each seam, and lines that were copied out of
            # an array end in a comma.
            return parse_json(text.removeprefix("\ufeff").rstrip().removesuffix(","))
        except RecordError:
            raise
        except ValueError as error:
            if text.lstrip().startswith(("//", "/*", "#", "```")):
                raise RecordError("this line is a comment or a code fence, and not JSON. Remove it.") from None
            if "Invalid \\" in str(error):
                raise RecordError(f"this line cannot be read ({error}). {_BACKSLASH_FIX}") from None
            cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise RecordError(f"this line cannot be read ({cause}). Write one JSON object on each line.") from None
