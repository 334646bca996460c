"""Files that mmrl makes once and keeps."""

import os
import uuid
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

from mmrl.utils.errors import ConfigError, brief
from mmrl.utils.formats import FORMAT_VERSION


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file of this name in the cache, written first if it is not there.

    It appears whole or not at all, so ranks and workers may ask for it at the same time.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mmrl")
    path = Path(os.environ.get("MMRL_CACHE") or default, f"v{FORMAT_VERSION}", name).expanduser().absolute()
    if os.path.isfile(path):
        return path
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the cache at {path.parent} ({brief(error)}). Set MMRL_CACHE to a folder with room."
        ) from error
    return path


def converted(path: Path, kind: str, write: Callable[[Path], object]) -> Path:
    """Another form of a data file. It is made anew when the file changes, and the older one is then deleted."""
    status = path.stat()
    name = digest(path.resolve(), kind)
    copy = cached(f"converted/{name}/{digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)}", write)
    for older in copy.parent.glob("[!.]*"):
        if older != copy:
            older.unlink(missing_ok=True)
    return copy


def digest(*parts: object) -> str:
    """A file name for each distinct list of parts."""
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()
