"""Says what is at a path. ``os.path.isfile`` would take a failing disk or mount for a file that is not there."""

import os
import stat
from typing import Literal

from mmrl.utils.blame import raise_if_ours


def kind_of(path: str | os.PathLike[str]) -> Literal["file", "folder"] | None:
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        raise_if_ours(f"Looking for {os.fspath(path)[:200]!r}", error)
        return None
    return "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else None
