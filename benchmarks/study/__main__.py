"""Does token credit help? Warm-starts a small model, audits it, tunes each method, and trains each over many seeds.

    python -m benchmarks.study [--until STAGE] [--out runs/study] [--device cuda --workers 16] [--minutes 10]

What has finished is not repeated, so the same command goes on where it stopped. protocol.py has the design.
"""

import argparse
import json
import os
from pathlib import Path

from . import protocol, stages
from .runs import Workers
from .warm_start import warm_start

STAGES = ("warm", "pilot", "audit", "tuning", "study", "report")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--until", choices=STAGES, default="report", help="the last stage to carry out")
    add("--report-only", action="store_true", help="report on the seeds that have finished")
    add("--out", type=Path, default=Path("runs/study"))
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--workers", type=int, default=1, help="processes of one thread, which share the device")
    add("--minutes", type=float, help="stop training after this long")
    add("--seeds", type=int, default=protocol.SEEDS)
    add("--steps", type=int, default=protocol.STEPS, help="of each run after the pilot")
    add("--audit-records", type=int, default=protocol.AUDIT_RECORDS)
    options = parser.parse_args()
    sizes, stored = {"steps": options.steps, "audit_records": options.audit_records}, options.out / "sizes.json"
    if stored.exists() and json.loads(stored.read_text()) != sizes:
        parser.error(f"{options.out} holds a study with {stored.read_text()}. Give those, or another --out.")
    options.out.mkdir(parents=True, exist_ok=True)
    stored.write_text(json.dumps(sizes))
    return options


def train(options: argparse.Namespace) -> None:
    jobs = {
        "pilot": stages.pilot(),
        "audit": stages.audit(options.audit_records),
        "tuning": stages.tuning(options.steps),
        "study": stages.study(options.steps, options.seeds),
    }
    workers = Workers(options.workers, options.device, options.minutes and 60 * options.minutes)
    try:
        warm_start(workers)
        for stage in STAGES[1 : STAGES.index(options.until) + 1]:
            workers.run(jobs.get(stage, ()))
    except TimeoutError:
        raise SystemExit("Time is up. The same command goes on, and --report-only reports on whole seeds.") from None
    finally:
        workers.close()


def main() -> None:
    options = parse()
    os.chdir(options.out)  # so that configs hold relative paths, and the folder can be moved
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    if not options.report_only:
        train(options)
    if options.until == "report":
        from .report import report

        report()


if __name__ == "__main__":
    main()
