"""The byte-offset index of JSON and CSV files: one pass finds the records, and each is parsed on access."""

from array import array
from pathlib import Path
from typing import Any
from zlib import crc32

from mmrl.utils.errors import ConfigError, RecordError, brief, require

from ..limits import MAX_RECORD_BYTES, TOO_LARGE


class IndexedRecords:
    """Records in a text file, at 32 bytes of memory each.

    Args:
        name: The file as the user knows it.
        path: The same file, or its copy in UTF-8.
    """

    def __init__(self, name: Path, path: Path) -> None:
        self.name, self.path = name, path.absolute()
        self.spans = array("q")  # offset, size, line and checksum, for each record

    def __len__(self) -> int:
        return len(self.spans) // 4

    def origin(self, index: int) -> str:
        return f"{self.name}:{self.spans[4 * index + 2]}"

    def parse(self, text: str) -> Any:
        """One record's fields."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        start, size, _, checksum = self.spans[4 * index : 4 * index + 4]
        if size > MAX_RECORD_BYTES:
            raise RecordError(TOO_LARGE)
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                data = file.read(size)
        except OSError as error:
            raise ConfigError(f"Cannot read {self.name} any more ({brief(error)}). Put it back.") from error
        require(crc32(data) == checksum, f"{self.name} has changed since it was opened. Start again on the new file.")
        try:
            return self.parse(data.decode())
        except UnicodeDecodeError as error:
            raise RecordError(
                f"this record is not in UTF-8, from its byte {error.start + 1}. Type that character again, "
                "or name the file's encoding with --data.encoding."
            ) from None
