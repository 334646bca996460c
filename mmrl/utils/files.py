"""File operations that the standard library leaves unsafe."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from uuid import uuid4

from mmrl.utils.internal_errors import raise_if_internal


@contextmanager
def atomic_write(path: Path, temporary_name: str | None = None, fsync: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to ``path``, so that a reader never finds half a file.

    Args:
        path: The file to create or replace.
        temporary_name: Default: a hidden, unique name with the same suffix, so that several processes may write at
            once. With a fixed name, each write replaces what a killed one left behind.
        fsync: Flush the file to disk before the rename, so that it also survives a crash of the machine.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent / (temporary_name or f".{uuid4().hex}{path.suffix}")
    try:
        yield temporary
        if fsync:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def path_type(path: str | os.PathLike[str]) -> Literal["file", "folder"] | None:
    """What is at a path. ``os.path.isfile`` would take a failing disk or mount for a missing file."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        raise_if_internal(f"Looking for {os.fspath(path)[:200]!r}", error)
        return None
    return "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else None
