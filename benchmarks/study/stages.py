"""The jobs of each stage after the warm start, and what later stages read of them."""

import json
from collections.abc import Iterator
from pathlib import Path

from . import protocol
from .protocol import METHODS, config
from .runs import Job
from .tasks import TASKS


def accuracy(folder: Path) -> float:
    return json.loads((folder / "scores.json").read_text())["scores"][0]["metrics"]["pass@1"]


def audit_of(task: str) -> dict:
    return json.loads(Path("audit", task, "audit.json").read_text())


def methods() -> dict[str, protocol.Method]:
    return protocol.with_best_rules([audit_of(task) for task in TASKS])


def tuned(name: str) -> dict[float, float]:
    """A method's accuracy by learning rate."""
    return {rate: accuracy(Path("tuning", name, str(rate))) for rate in protocol.RATES}


def _untrained(split: str) -> Job:
    return Job(Path("before", split), "validate", config(split, METHODS["GRPO"], 0, 0, 1))


def pilot() -> Iterator[Job]:
    yield _untrained("pilot")
    for rate in protocol.PILOT_RATES:
        own = config("pilot", METHODS["GRPO"], rate, protocol.PILOT_SEED, protocol.PILOT_STEPS)
        yield Job(Path("pilot", str(rate)), "fit", own)


def audit(records: int) -> Iterator[Job]:
    for task in TASKS:
        data = protocol.part("VideoDataModule", train=protocol.records("pilot", task), **protocol.DATA_OPTIONS)
        own = config("pilot", METHODS["GRPO"], 0, protocol.PILOT_SEED, protocol.STEPS) | {"data": data}
        yield Job(Path("audit", task), "audit", own, ["--records", str(records), *protocol.AUDIT])


def tuning(steps: int) -> Iterator[Job]:
    for name, method in methods().items():
        for rate in protocol.RATES:
            yield Job(
                Path("tuning", name, str(rate)), "fit", config("tuning", method, rate, protocol.TUNING_SEED, steps)
            )


def study(steps: int, seeds: int) -> Iterator[Job]:
    yield _untrained("study")
    for seed in range(seeds):
        for name, method in methods().items():
            own = config("study", method, max(protocol.RATES, key=tuned(name).get), seed, steps) | {"run_name": name}
            yield Job(Path("study", name, str(seed)), "fit", own)
