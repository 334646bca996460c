"""Parquet and Arrow files, memory-mapped for random access."""

import json
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmrl.utils.errors import RecordError, brief
from mmrl.utils.internal_errors import as_internal_error, raise_if_internal

from ..cache import converted

_BATCH_BYTES = 2**24


def first_row(rows: Any) -> dict[str, Any]:
    """Arrow's own rows hold media as bytes, which are then decoded in a loader worker like any other."""
    try:
        record = rows.to_pylist()[0]
        return {field.name: _plain(record[field.name], field.type) for field in rows.schema}
    except (ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
        raise_if_internal("Reading a row", error)
        raise RecordError(f"this row cannot be read ({brief(error)}). Write it again.") from None


def _plain(value: Any, kind: Any) -> Any:
    """``datasets`` stores values of mixed types as JSON text."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if pa.types.is_struct(kind):
        return {field.name: _plain(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value
    return json.loads(value)


class ArrowRecords:
    """Parquet is compressed in row groups, which rule out random access, so it is cached once as Arrow."""

    def __init__(self, path: Path, is_parquet: bool) -> None:
        self.name = path
        try:
            self.path = converted(path, "arrow", lambda copy: _to_arrow(path, copy)) if is_parquet else path.absolute()
            self._map()
        except (pa.ArrowException, OSError) as error:
            raise _corrupt(path, error) from None

    def _map(self) -> None:
        with pa.memory_map(str(self.path)) as file:
            contents = file.read_buffer()
        reader = pa.ipc.open_file if contents[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
        self.batches = reader(contents).read_all().to_batches()
        self.starts = list(accumulate(map(len, self.batches), initial=0))

    def __getstate__(self) -> tuple[Path, Path]:
        return self.name, self.path  # or a spawned worker would be sent every row

    def __setstate__(self, state: tuple[Path, Path]) -> None:
        self.name, self.path = state
        self._map()

    def __len__(self) -> int:
        return self.starts[-1]

    def origin(self, index: int) -> str:
        return f"{self.name}, record {index + 1}"

    def __getitem__(self, index: int) -> Any:
        batch = bisect_right(self.starts, index) - 1
        return first_row(self.batches[batch].slice(index - self.starts[batch], 1))


def _corrupt(path: Path, error: Exception) -> RecordError:
    if isinstance(error, pa.ArrowNotImplementedError):  # such as a compression that this pyarrow was built without
        raise as_internal_error(f"Reading {path}", error) from None
    raise_if_internal(f"Reading {path}", error)
    return RecordError(f"{path} is truncated or corrupt ({brief(error)}). Download or write it again.")


def _to_arrow(path: Path, copy: Path) -> None:
    import pyarrow.parquet as pq

    def batches(file: Any) -> Any:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = min(4096, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            try:
                yield from file.iter_batches(rows, row_groups=[number], use_threads=False)
            except OSError as error:  # Arrow raises this for a bad page, which is no error of the cache
                raise _corrupt(path, error) from None

    try:
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except OSError as error:
        raise _corrupt(path, error) from None
    with file, pa.OSFile(str(copy), "wb") as sink, pa.ipc.new_stream(sink, file.schema_arrow) as writer:
        for batch in batches(file):
            writer.write_batch(batch)
