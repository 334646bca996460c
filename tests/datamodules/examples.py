"""The same three problems, as each trainer's users write them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import picture, write_jsonl

PROBLEMS = [
    ('What is ∠A, in "degrees"?', "images/0.png", "007"),
    ("Two lines;\nwhich, of the café's?", "images/1.png", "1.50"),
    ("No image.", None, "zebra"),
]


def write_images(folder):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for index in range(2):
        picture(index, 56, 56).save(folder / f"images/{index}.png")
    return folder


def _marked(question, image):
    return "<image>" * bool(image) + question


def _listed(image):
    return [image] if image else []


LAYOUTS = {
    "EasyR1": lambda q, i, a: {"problem": _marked(q, i), "images": _listed(i), "answer": a},
    "verl": lambda q, i, a: {
        "data_source": "me/shapes",
        "prompt": [{"role": "user", "content": _marked(q, i)}],
        "images": [{"bytes": None, "path": each} for each in _listed(i)],
        "reward_model": {"style": "rule", "ground_truth": a},
        "extra_info": {"split": "train", "answer": a},
    },
    "TRL": lambda q, i, a: {"prompt": [{"role": "user", "content": q}], "image": i, "solution": a},
    "TRL parts": lambda q, i, a: {
        "prompt": [{"role": "user", "content": [{"type": "image"}] * bool(i) + [{"type": "text", "text": q}]}],
        "images": _listed(i),
        "solution": a,
    },
    "ms-swift": lambda q, i, a: {
        "messages": [{"role": "user", "content": _marked(q, i)}, {"role": "assistant", "content": f"It is {a}."}],
        "images": _listed(i),
        "videos": [],
        "solution": f"<answer> {a} </answer>",
    },
    "Video-R1": lambda q, i, a: {
        "problem": q,
        "data_type": "image" if i else "text",
        "problem_type": "free-form",
        "options": [],
        "solution": f"<answer>{a}</answer>",
        "path": f"./{i}" if i else "",
    },
    "VLM-R1": lambda q, i, a: {
        "image": i,
        "conversations": [{"from": "human", "value": _marked(q, i)}, {"from": "gpt", "value": a}],
    },
    "RefCOCO": lambda q, i, a: {"image": i, "problem": q, "solution": a, "width": 56, "height": 56},
}


def records_of(layout):
    return [LAYOUTS[layout](*problem) for problem in PROBLEMS]


def write_table(path, records, delimiter=",", cell=json.dumps):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(records[0])
        writer.writerows([cell(v) if isinstance(v, list | dict) else v for v in each.values()] for each in records)
    return path


def _json(folder, records, **options):
    (folder / "d.json").write_text(json.dumps(records, ensure_ascii=False, **options), "utf-8")
    return folder / "d.json"


def _parquet(folder, records):
    pq.write_table(pa.Table.from_pylist(records), folder / "d.parquet", row_group_size=2)
    return folder / "d.parquet"


def _saved(folder, records):
    import datasets

    datasets.Dataset.from_list(records).save_to_disk(folder)
    return folder


def _as_on_the_hub(folder, records):
    _parquet(folder, records)
    card = "configs:\n- config_name: default\n  data_files:\n  - {split: train, path: d.parquet}"
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    return f"{folder}@train"


def _shards(folder, records):
    for number, record in zip((1, 2, 10), records, strict=True):
        write_jsonl(folder / f"part-{number}.jsonl", [record])
    return folder


FILE_TYPES = {
    "JSONL": lambda folder, records: write_jsonl(folder / "d.jsonl", records),
    "JSON": _json,
    "indented JSON": lambda folder, records: _json(folder, records, indent=2),
    "parquet": _parquet,
    "CSV": lambda folder, records: write_table(folder / "d.csv", records),
    "CSV from pandas": lambda folder, records: write_table(folder / "d.csv", records, cell=repr),
    "TSV": lambda folder, records: write_table(folder / "d.tsv", records, "\t"),
    "saved dataset": _saved,
    "Hub dataset": _as_on_the_hub,
    "folder": _shards,
    "glob": lambda folder, records: _shards(folder, records) / "part-*.jsonl",
}


def model_inputs(samples):
    """What the model and the rewards' reference depend on."""
    return [(each.messages, each.images, each.videos, each.answer) for each in samples]


def expected(folder):
    return [
        (
            [{"role": "user", "content": [{"type": "image"}] * bool(image) + [{"type": "text", "text": question}]}],
            [str(folder / each) for each in _listed(image)],
            [],
            answer,
        )
        for question, image, answer in PROBLEMS
    ]
