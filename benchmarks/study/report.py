"""The study's tables. ``mmrl compare`` gives the accuracies and their intervals."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.stats import t
from tabulate import tabulate

from mmrl.cli import main
from mmrl.comparison.intervals import margin

from . import protocol, stages
from .figure import draw
from .tasks import HABITS, TASKS, habits, key_tokens


def whole_seeds(names: list[str]) -> int:
    count = 0
    while all(Path("study", name, str(count)).exists() for name in names):
        count += 1
    return count


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _tested(folder: Path) -> list[dict]:
    lines = (each for each in _lines(folder / "completions.jsonl") if each["split"] == "val")
    return sorted(lines, key=lambda each: each["id"])


@cache
def _responses() -> dict[str, str]:
    return {each["id"]: each["response"] for each in _lines(Path(protocol.records("study-val")))}


def details(tested: list[dict]) -> list[float]:
    """A run's test accuracy on each task, and where each bad habit applies."""
    responses, right = _responses(), defaultdict(list)
    for each in tested:
        task = each["id"].split("-")[0]
        for name, verdict in [(task, each["correct"]), *habits(TASKS[task], responses[each["id"]], each["completion"])]:
            right[name].append(verdict)
    return [fmean(right[name]) for name in (*TASKS, *HABITS)]


def _logged(folder: Path) -> dict[str, list[float]]:
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    curves = {name: [float(row[name]) for row in rows if row[name]] for name in ("train/reward", "train/entropy")}
    return curves | {"seconds": json.loads((folder / "seconds.json").read_text())}


def compared(names: list[str], seeds: int) -> dict[str, dict]:
    """Each method's score, with the means over its seeds of what its runs logged."""
    folders = {name: [Path("study", name, str(seed)) for seed in range(seeds)] for name in names}
    every = [str(folder) for own in folders.values() for folder in own]
    with redirect_stdout(io.StringIO()) as printed:
        main(["compare", *every, "--baseline", "GRPO", "--json", "--out", "comparison.html"])
    found = json.loads(printed.getvalue())
    print(*found["notes"], sep="\n")
    results = {group["name"]: group["scores"]["val"] for group in found["groups"]}
    tested = {name: list(map(_tested, own)) for name, own in folders.items()}
    rates = {name: np.array([[each["correct"] for each in run] for run in own], float) for name, own in tested.items()}
    for name, own in folders.items():
        results[name]["margin_by_seed"] = margin(rates[name] - rates["GRPO"])
        results[name]["details"] = np.mean(list(map(details, tested[name])), axis=0)
        logs = list(map(_logged, own))
        results[name] |= {key: np.mean([each[key] for each in logs], axis=0) for key in logs[0]}
    return {name: results[name] for name in names}


def share_on_key_tokens(audit: dict, credit: Callable[[dict], np.ndarray]) -> str:
    """With its 95% interval, from leaving out each record in turn."""
    by_record = defaultdict(lambda: np.zeros(2))
    for each in audit["completions"]:
        own, keys = credit(each), key_tokens([token.strip() for token in each["tokens"]])
        by_record[each["id"]] += own[keys].sum(), own.sum()
    sums = np.array(list(by_record.values()))
    without, freedom = np.divide(*(sums.sum(axis=0) - sums).T), len(sums) - 1
    return f"{np.divide(*sums.sum(axis=0)):.2f} ± {t.isf(0.025, freedom) * np.sqrt(freedom * without.var()):.2f}"


def _show(title: str, head: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, head, 'github', disable_numparse=True)}")


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _estimate(each: dict) -> str:
    return f"{each['value']:.2f}" + ("" if each["low"] == each["high"] else f" ± {each['high'] - each['value']:.2f}")


def show_audit(task: str) -> None:
    audit = stages.audit_of(task)
    # True credit keeps its sign, toward the outcome, so that the noise of its estimate cancels.
    true = share_on_key_tokens(audit, lambda each: each["direction"] * np.array(each["true_credit"]))
    keys = {
        rule: share_on_key_tokens(audit, lambda each, rule=rule: np.abs(each["claimed"][rule]))
        for rule in audit["scores"]
    }
    found = sorted((audit["baselines"] | audit["scores"]).items(), key=lambda row: -row[1]["top_fifth_share"]["value"])
    _show(
        f"Audit of {task}: {len(audit['completions'])} completions, of {audit['records'] - audit['tied']} records that "
        f"did not tie. The key tokens have {true} of the true credit.",
        ["Rule", "True credit in its top fifth", "Rank correlation", "Its credit on key tokens"],
        [
            [rule, _estimate(each["top_fifth_share"]), _estimate(each["rank_correlation"]), keys.get(rule, "")]
            for rule, each in found
        ],
    )


def show_methods(results: dict[str, dict], seeds: int) -> None:
    # No share of an interval has fewer degrees of freedom than the seeds', so this errs wide.
    wider = t.isf(0.025 / (len(results) - 1), seeds - 1) / t.isf(0.025, seeds - 1)
    before = Path("before/study")
    rows = [["Before RL", _percent(stages.accuracy(before)), "", "", "", *map(_percent, details(_tested(before)))]]
    for name, each in results.items():
        gain = each.get("difference")
        rows.append(
            [
                name,
                f"{_percent(each['mean'])} ± {_percent(each['margin'])}",
                f"{100 * gain['mean']:+.1f} ± {_percent(gain['margin'])}" if gain else "",
                "yes" if gain and abs(gain["mean"]) > wider * gain["margin"] else "",
                f"± {_percent(each['margin_by_seed'])}" if gain else "",
                *map(_percent, each["details"]),
                f"{each['train/entropy'][-1]:.3f}",
                f"{each['seconds'].sum():.1f}",
            ]
        )
    _show(
        f"Test accuracy over {seeds} seeds. A difference counts if it is over {wider:.2f} times its margin.",
        ["Method", "Accuracy", "From GRPO", "Counts", "By seed", *TASKS, *HABITS, "Last entropy", "CPU seconds"],
        rows,
    )


def report() -> None:
    """Prints the tables, and writes study.png and comparison.html."""
    if not Path("before/study").exists() or (seeds := whole_seeds(names := list(stages.methods()))) < 2:
        raise SystemExit("Fewer than two seeds have finished.")
    pilots = {"Before RL": Path("before/pilot")} | {
        str(rate): Path("pilot", str(rate)) for rate in protocol.PILOT_RATES
    }
    _show(
        "GRPO's pilot, by learning rate", list(pilots), [[_percent(stages.accuracy(each)) for each in pilots.values()]]
    )
    for task in TASKS:
        show_audit(task)
    rows = [[name, *map(_percent, stages.tuned(name).values())] for name in names]
    _show("Tuning, by learning rate", ["Method", *map(str, protocol.RATES)], rows)
    results = compared(names, seeds)
    show_methods(results, seeds)
    draw(results, Path("study.png"))
