"""Run folders with verdicts chosen by hand, in the form that a real run writes."""

import csv
from statistics import fmean

import yaml

from tests.helpers import write_jsonl


def write_run(folder, verdicts, seed=0, method="GRPO", steps=4, last=None, text="", top=None, ids=None, **options):
    """``verdicts`` has a 0 or a 1 for each record of the last validation. The training reward is step + seed."""
    folder.mkdir(parents=True)
    last = last or steps
    config = {
        "seed_everything": seed,
        "model": {"class_path": f"mmrl.{method}", "init_args": {"model_name": "m", "learning_rate": 1e-6, **options}},
        "trainer": {"max_steps": steps, "default_root_dir": str(folder.parent)},
        **(top or {}),
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with (folder / "metrics.csv").open("w", newline="") as file:
        rows = [[step, step + seed, ""] for step in range(1, last + 1)]
        csv.writer(file).writerows(
            [["step", "train/reward", "val/pass@1"], [0, "", 0], *rows, [last, "", fmean(verdicts)]]
        )
    lines = [
        {"step": step, "split": "val", "id": f"{name}{text}", "question": f"Q{text}", "answer": text, "rewards": {}}
        | {"completion": f"{method} says{text}", "correct": bool(step and verdict)}
        for step in (0, last)
        for name, verdict in zip(ids or range(len(verdicts)), verdicts, strict=True)
    ]
    write_jsonl(folder / "completions.jsonl", lines)
    return folder


def write_test(folder, verdicts, checkpoint, **options):
    """What `mmrl test` leaves of a checkpoint that it was given as the model."""
    write_run(folder, verdicts, model_name=str(checkpoint), **options)
    (folder / "metrics.csv").write_text(f"step,test/pass@1\n4,{fmean(verdicts)}\n")
    completions = folder / "completions.jsonl"
    completions.write_text(completions.read_text().replace('"val"', '"test"'))
    return folder
