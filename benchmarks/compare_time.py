"""Times `mmrl compare` on 30 long runs, which are one real run folder made longer.

python benchmarks/compare_time.py runs/quickstart/version_0 [--steps 10000] [--keep DIR]
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

GROUPS, SEEDS, RECORDS, LINES_A_STEP, VALIDATE_EVERY = 10, 3, 1000, 8, 1000


def write_run(real, folder, group, seed, steps):
    folder.mkdir(parents=True)
    stream, config = random.Random(group * SEEDS + seed), yaml.safe_load((real / "config.yaml").read_text())
    config["seed_everything"], config["trainer"]["max_steps"] = seed, steps
    config["model"]["init_args"]["learning_rate"] = (group + 1) / 1e6
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    rows = list(csv.DictReader((real / "metrics.csv").open()))
    trained = [name for name, value in next(row for row in rows if row["train/reward"]).items() if value]
    line = json.loads((real / "completions.jsonl").open().readline()) | {"completion": "A line of reasoning. " * 20}
    with (folder / "metrics.csv").open("w") as metrics, (folder / "completions.jsonl").open("w") as completions:
        table = csv.DictWriter(metrics, list(rows[0]))
        table.writeheader()
        for step in range(1, steps + 1):
            level = 0.3 + (0.3 + group / 50 + seed / 100) * (step / steps) ** 0.5
            table.writerow({name: stream.gauss(level, 0.1) for name in trained} | {"step": step})
            completions.write(f"{json.dumps(line | {'step': step, 'split': 'train'})}\n" * LINES_A_STEP)
            if step % VALIDATE_EVERY == 0 or step == steps:
                verdicts = [stream.gauss(record / RECORDS, 0.1) < level for record in range(RECORDS)]
                table.writerow({"step": step, "val/pass@1": sum(verdicts) / RECORDS})
                for record, correct in enumerate(verdicts):
                    own = {"step": step, "split": "val", "id": str(record), "correct": correct}
                    print(json.dumps(line | own), file=completions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="where to leave the runs and the page")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        for number in range(GROUPS * SEEDS):
            write_run(args.run, root / f"version_{number}", *divmod(number, SEEDS), args.steps)
        size, start = sum(path.stat().st_size for path in root.rglob("*.*")), time.perf_counter()
        subprocess.run([sys.executable, "-m", "mmrl", "compare", root, "--out", root / "comparison.html"], check=True)
        print(
            f"{GROUPS * SEEDS} runs of {args.steps:,} steps, {size / 1e9:.1f} GB: {time.perf_counter() - start:.1f} s"
        )
