"""What a layout may need to know beyond one record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmrl.utils.errors import RecordError, require

from ..media.locate import MediaResolver


@dataclass
class Shard:
    """The file that a record stands in, and how the user wants it read. The options are those of ``read_samples``."""

    records: Any
    media: MediaResolver
    answer_index_base: int | None = None
    continue_final_message: bool = False
    _places: dict[str, int] = field(default_factory=dict)
    _scanned: int = 0

    def __post_init__(self) -> None:
        base, goes_on = self.answer_index_base, self.continue_final_message
        require(base in (None, 0, 1), f"answer_index_base must be 0 or 1, the first option's number, got {base!r}.")
        require(isinstance(goes_on, bool), f"continue_final_message must be true or false, got {goes_on!r}.")
        name = getattr(self.records, "name", None)
        self.file = Path(name.name.lower().removesuffix(".gz") if isinstance(name, Path) else "")

    def row(self, index: str) -> Mapping[str, Any] | None:
        """The record whose ``index`` column holds this. The file is read only as far as that."""
        while index not in self._places and self._scanned < len(self.records):
            place, self._scanned = self._scanned, self._scanned + 1
            try:
                record = self.records[place]
            except RecordError:  # it is named when its own turn comes
                continue
            if isinstance(record, Mapping):
                self._places.setdefault(str(record.get("index")), place)
        return self.records[self._places[index]] if index in self._places else None
