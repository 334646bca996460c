"""Appends to a log, so that a full disk leaves no half line."""

from pathlib import Path


def append_whole(path: Path, text: str) -> None:
    """Append all of the text, or else none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        # backslashreplace writes a lone surrogate, which UTF-8 cannot hold, as the same escape that JSON uses.
        with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
    except OSError as error:
        if path.is_file():
            with path.open("rb+") as written:
                written.truncate(size)
        error.filename = str(path)
        raise
