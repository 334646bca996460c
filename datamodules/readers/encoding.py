"""Converts a text file, however it was saved, to UTF-8 with lines that end in a line feed."""

import codecs
import gzip
import io
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from mmrl.utils.errors import ConfigError, RecordError, brief

from ..cache import converted
from ..limits import MAX_RECORD_BYTES
from ..warn_once import warn_once

CHUNK = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_FIX = "Save it as UTF-8, or name its encoding with --data.encoding, such as utf-8, cp1252 or gbk."


def as_utf8(path: Path, encoding: str | None) -> Path:
    """The file itself if it can be read in place, or else a copy in the cache."""
    name = path
    try:
        head = _head(path)
        if head.startswith(b"\x1f\x8b"):
            path = converted(name, "gunzip", lambda copy: _gunzip(name, copy))
            head = _head(path)
        codec = _codec(path, head, name, encoding)
        if codec == "utf-8" and (b"\n" in head or b"\r" not in head[:-1]):
            return path
        return converted(path, codec, lambda copy: _transcode(path, codec, copy))
    except UnicodeError as error:
        raise RecordError(f"{name} cannot be read as text ({brief(error)}). {_FIX}") from None
    except (EOFError, zlib.error) as error:
        raise RecordError(f"{name} is truncated or corrupt ({brief(error)}). Download it again.") from None


def lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with the offset at which it starts. One that is over the limit is truncated just past it."""
    start = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
    while line := file.readline(MAX_RECORD_BYTES + 1):
        yield start, line
        start += len(line)
        while not line.endswith(b"\n") and (line := file.readline(CHUNK)):
            start += len(line)


def _codec(path: Path, head: bytes, name: Path, encoding: str | None) -> str:
    """A byte-order mark wins over ``encoding``, which may be meant for other files of the run."""
    # With chunk_size=0 the first encoding that decodes wins. Scoring would prefer Windows-1252 for "∠A = 90°" in UTF-8.
    match = from_bytes(
        _excerpt(path), steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if encoding is None or (match and match.bom):
        if 0 in head[:2] and not (match and match.bom):  # UTF-16 with no byte-order mark is often valid UTF-8 too
            return "utf-16-le" if head[0] else "utf-16-be"
        if match is None or (match.encoding == "cp1252" and not _is_western(head + match.raw)):
            raise UnicodeError("its encoding is not recognised")
        encoding = match.encoding
        if encoding == "cp1252":
            shown = "".join(each for each in str(match) if not each.isascii())[:20]
            warn_once(f"{name} is not in UTF-8, and is read as Windows-1252, giving {shown!r}. If wrong: {_FIX}")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ConfigError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252 or gbk.") from None
    return codecs.lookup(encoding).name


def _is_western(text: bytes) -> bool:
    """Almost any bytes are valid Windows-1252. Its accents and signs mostly stand alone, unlike in GBK or UTF-8."""
    runs = re.findall(rb"[\x80-\xff]+", text)
    return sum(len(run) == 1 for run in runs) >= 0.5 * len(runs)


def _excerpt(path: Path) -> bytes:
    """The file's start and its first non-ASCII text, since charset-normalizer holds all its input in memory.

    Cuts fall on multiples of 4 bytes and after ASCII bytes, so they split no character in any of the encodings.
    """
    with path.open("rb") as file:
        excerpt = bytearray(file.read(4))
        while excerpt.isascii() and (chunk := file.read(CHUNK)):
            if not chunk.isascii() and (first := re.search(rb"[\x80-\xff]", chunk)):
                file.seek(first.start() // 4 * 4 - len(chunk), io.SEEK_CUR)
                excerpt += file.read(4)
        while not excerpt[-2:].isascii() and (more := file.read(4)):
            excerpt += more
    return bytes(excerpt)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(CHUNK)


def _gunzip(path: Path, copy: Path) -> None:
    with gzip.open(path) as compressed, copy.open("wb") as plain:
        shutil.copyfileobj(compressed, plain)


def _transcode(path: Path, codec: str, copy: Path) -> None:
    with path.open(encoding=codec) as text, copy.open("w", encoding="utf-8", newline="\n") as plain:
        shutil.copyfileobj(text, plain)
