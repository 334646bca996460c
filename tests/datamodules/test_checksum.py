import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from mmrl.datamodules import read_samples
from mmrl.datamodules.checksum import checksum

from tests.helpers import write_jsonl

RECORDS = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(320)]


def edited(place):
    return [
        {**record, "answer": "0" * len(record["answer"])} if n == place else record for n, record in enumerate(RECORDS)
    ]


def stored(kind, records, folder):
    folder.mkdir()
    path = folder / f"data.{kind}"
    if kind == "jsonl":
        write_jsonl(path, records)
    elif kind == "json":
        path.write_text(json.dumps(records))
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=100)
    else:
        return Dataset.from_list(records) if kind == "dataset" else records
    return str(path)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "dataset", "dicts"])
def test_one_edited_answer_changes_it_and_a_move_does_not(kind, tmp_path):
    versions = [RECORDS, RECORDS, edited(1), edited(162), edited(319)]
    sums = [checksum(read_samples(stored(kind, each, tmp_path / str(n)))) for n, each in enumerate(versions)]
    assert sums[0] == sums[1]
    assert len(set(sums)) == 4


def test_the_order_of_a_shuffled_dataset_counts():
    dataset = Dataset.from_list(RECORDS)
    first, again, other = (checksum(read_samples(dataset.shuffle(seed))) for seed in (0, 0, 1))
    assert first == again != other
