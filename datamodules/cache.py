"""The on-disk cache of converted data files and downloads."""

import os
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

from mmrl.utils.errors import ConfigError, brief
from mmrl.utils.files import atomic_write
from mmrl.utils.formats import FORMAT_VERSION


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file of this name in the cache, written first if it is not there.

    The write is atomic, so ranks and workers may ask for it at the same time.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mmrl")
    path = Path(os.environ.get("MMRL_CACHE") or default, f"v{FORMAT_VERSION}", name).expanduser().absolute()
    if os.path.isfile(path):
        return path
    try:
        with atomic_write(path) as temporary:
            write(temporary)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the cache at {path.parent} ({brief(error)}). Set MMRL_CACHE to a folder with room."
        ) from error
    return path


def converted(path: Path, kind: str, write: Callable[[Path], object]) -> Path:
    """A converted copy of a data file. It is rebuilt when the file changes, and the older one is then deleted."""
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
