"""Records that are given in Python, as a list of dicts."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class ListRecords:
    """Each record reads as it would from a file of JSON. Images, bytes and arrays of pixels pass through."""

    def __init__(self, records: Sequence[Any]) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def origin(self, index: int) -> str:
        return f"the list, record {index + 1}"

    def __getitem__(self, index: int) -> Any:
        return _plain(self.records[index])


def _plain(value: Any) -> Any:
    """pandas gives NumPy's numbers, and arrays in place of lists."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and (value.ndim < 2 or value.dtype == object)):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
