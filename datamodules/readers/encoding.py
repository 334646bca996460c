"""Text files as people save them, brought to UTF-8 with lines that end in a line feed."""

import codecs
import gzip
import io
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mmrl.utils.errors import ConfigError, RecordError, brief

from ..cache import converted
from ..limits import MAX_RECORD_BYTES
from ..notices import warn_once

CHUNK = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_FIX = "Save it as UTF-8, or name its encoding with --data.encoding, such as cp1252, gbk or shift_jis."


def as_utf8(path: Path, encoding: str | None) -> Path:
    """The file itself if it can be read in place, or else a copy in the cache."""
    name = path
    try:
        if _head(path).startswith(b"\x1f\x8b"):
            path = converted(name, "gunzip", lambda copy: _unpack(name, copy))
        head = _head(path)
        codec = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), None)
        codec = codec or _unmarked(path, name, encoding)
        if codec == "utf-8" and (b"\n" in head or b"\r" not in head[:-1]):
            return path
        return converted(path, codec, lambda copy: _transcode(path, codec, copy))
    except UnicodeError as error:
        raise RecordError(f"{name} cannot be read as text ({brief(error)}). {_FIX}") from None
    except (EOFError, zlib.error) as error:
        raise RecordError(f"{name} is cut short or damaged ({brief(error)}). Fetch it again.") from None


def lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with the offset at which it starts. One that is over the limit is cut just past it."""
    start = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
    while line := file.readline(MAX_RECORD_BYTES + 1):
        yield start, line
        start += len(line)
        while not line.endswith(b"\n") and (line := file.readline(CHUNK)):
            start += len(line)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(CHUNK)


def _unpack(path: Path, copy: Path) -> None:
    with gzip.open(path) as packed, copy.open("wb") as plain:
        shutil.copyfileobj(packed, plain)


def _transcode(path: Path, codec: str, copy: Path) -> None:
    with path.open(encoding=codec) as text, copy.open("w", encoding="utf-8", newline="\n") as plain:
        shutil.copyfileobj(text, plain)


def _unmarked(path: Path, name: Path, encoding: str | None) -> str:
    """The encoding of a file with no byte-order mark."""
    if encoding is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ConfigError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252 or gbk.") from None
        return codecs.lookup(encoding).name
    head = _head(path)[:400]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    sound = broken = lone = 0
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        while text := file.read(CHUNK):
            if not text.isascii():
                faults = len(text) - len(text.encode(errors="ignore").decode())
                broken += faults
                sound += len(text) - len(text.encode("ascii", "ignore")) - faults
                lone += len(re.findall("(?<![\udc80-\udcff])[\udc80-\udcff](?![\udc80-\udcff])", text)) if faults else 0
    if sound >= broken:  # the few records that are damaged will each be named
        return "utf-8"
    # In Western text, signs and accented letters stand alone among ASCII. Other scripts make runs, and cannot be told
    # apart by their bytes.
    if lone < 0.7 * broken:
        raise RecordError(f"{name} is not in UTF-8, and its bytes do not show which encoding it is in. {_FIX}")
    warn_once(f"{name} is not in UTF-8, and is read as Windows-1252. If that is wrong: {_FIX}")
    return "cp1252"
