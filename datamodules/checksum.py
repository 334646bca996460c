"""A checksum of every record of a dataset, taken from its stored form, since parsing each record would take minutes.

Media count by their paths, or where a record holds them, by their sizes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from mmrl.records.sample import Response, Sample
from mmrl.utils.errors import RecordError

from .digits import DigitOrder, Digits
from .mixing import Mixture
from .readers.arrow import ArrowRecords
from .readers.hub import DatasetRecords
from .readers.indexed_file import IndexedRecords
from .samples import Samples


def checksum(samples: Sequence[Sample]) -> str | None:
    """None for a sequence of the user's own, whose samples may be costly to make."""
    if isinstance(samples, Mixture):
        return _digest([samples.counts, *map(checksum, samples.parts)])
    if isinstance(samples, Samples):
        return _digest(_of_shard(records) for records, _ in samples.shards)
    return _digest(map(_plain, samples)) if isinstance(samples, list | tuple) else None


def _of_shard(records: Any) -> str:
    if isinstance(records, IndexedRecords):
        return sha256(records.spans[3::4]).hexdigest()  # indexing took each record's own checksum
    if isinstance(records, ArrowRecords):
        return _of_batches(records.batches)
    if isinstance(records, DatasetRecords):
        # A shuffled or filtered Dataset is its table and a list of rows. Gathering those would copy every image.
        tables = [table for table in (records.table.data, records.table._indices) if table is not None]
        return _digest(_of_batches(table.to_batches()) for table in tables)
    if isinstance(records, Digits | DigitOrder):
        return ""
    return _digest(_record(records, index) for index in range(len(records)))


def _record(records: Any, index: int) -> Any:
    try:
        return _plain(records[index])
    except RecordError:
        return None


def _plain(value: Any) -> Any:
    """What is the same in every process, as an object's own ``repr`` may not be."""
    if isinstance(value, Sample):
        value = [value.id, value.messages, value.images, value.videos, value.answer, value.columns, value.responses]
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_plain(each))) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return len(value)
    return value if isinstance(value, str | int | float | Response | None) else type(value).__name__


def _digest(parts: Iterable[Any]) -> str:
    total = sha256()
    for part in parts:
        total.update(ascii(part).encode())
    return total.hexdigest()[:16]


def _of_batches(batches: Iterable[pa.RecordBatch]) -> str:
    """Each leaf of the schema has sums of its own, so the result does not depend on where batches end."""
    sums: dict[str, int] = defaultdict(int)
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            _add(column, name, sums)
    return _digest(sorted(sums.items()))


def _add(column: Any, name: str, sums: dict[str, int]) -> None:
    import pyarrow.compute as pc

    def add(aspect: str, data: Any) -> None:
        sums[f"{name}:{aspect}"] = crc32(data, sums[f"{name}:{aspect}"])

    def numbers(values: Any) -> Any:
        return np.ascontiguousarray(values.drop_null().to_numpy(zero_copy_only=False))

    kind, types = column.type, pa.types
    if isinstance(column, pa.ExtensionArray):
        return _add(column.storage, name, sums)
    if types.is_dictionary(kind):
        return _add(column.dictionary_decode(), name, sums)
    if not len(column):
        return None
    add("nulls", numbers(column.is_null()))
    if types.is_struct(kind):
        for field, child in zip(kind, column.flatten(), strict=True):
            _add(child, f"{name}/{field.name}", sums)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        add("lengths", numbers(pc.list_value_length(column)))
        _add(column.flatten(), f"{name}/", sums)
    elif types.is_binary(kind) or types.is_large_binary(kind):
        add("lengths", numbers(pc.binary_length(column)))
    elif types.is_string(kind) or types.is_large_string(kind):
        text = column.drop_null().cast(pa.large_string())
        if len(text):
            _, offsets, data = text.buffers()
            ends = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
            add("lengths", np.diff(ends))
            add("values", memoryview(data or b"")[ends[0] : ends[-1]])
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        add("values", numbers(column))
    else:
        add("values", "".join(f"{value!a}," for value in column.to_pylist()).encode())
    return None
