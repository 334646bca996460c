"""A comparison as a page, as JSON, and as Markdown and LaTeX tables."""

import json
import re
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from mmrl.comparison.options import describe
from mmrl.pages.curves import Curve, chart
from mmrl.pages.writing import printable, render

Results = dict[str, Any]
_MARKS = {"*": "Unfinished.", "†": "Scored on other records."}


def as_json(results: Results) -> str:
    return json.dumps(results, indent=1, default=str) + "\n"


def as_markdown(results: Results) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(cell))

    head, *rows = ([text(cell) for cell in row] for row in _table(results))
    table = tabulate(rows, head, "pipe", disable_numparse=True, colalign=_alignment(head))
    notes = "".join(f"\n- {text(note)}" for note in results["notes"])
    return f"{table}\n\n{text(_caption(results))}\n{notes}".rstrip() + "\n"


def as_latex(results: Results) -> str:
    """A ``tabular``, which needs the package booktabs."""
    head, *rows = ([printable(cell) for cell in row] for row in _table(results))
    table = tabulate(rows, head, "latex_booktabs", disable_numparse=True, colalign=_alignment(head))
    table = table.translate(
        str.maketrans({"[": "{[}", "*": "{*}", "|": r"\textbar{}", "±": r"$\pm$", "†": r"\dag{}", "Δ": r"$\Delta$"})
    )
    return "".join(f"% {printable(line)}\n" for line in (_caption(results), *results["notes"])) + table + "\n"


def as_page(results: Results) -> str:
    groups = results["groups"]
    names = dict.fromkeys(name for group in groups for name in group["curves"])
    metrics = sorted({name for group in groups for name in group["metrics"]})
    return render(
        "comparison.html",
        **results,
        charts=[_chart(name, groups) for name in sorted(names, key=lambda name: name.startswith("train/"))],
        metrics=metrics,
        caption=_caption(results),
        describe=describe,
        percent=_percent,
        name_of=_name,
    )


FORMS: dict[str, Callable[[Results], str]] = {".html": as_page, ".json": as_json, ".md": as_markdown, ".tex": as_latex}


def _chart(name: str, groups: list[dict[str, Any]]) -> dict[str, Any]:
    own = {number: group["curves"][name] for number, group in enumerate(groups) if name in group["curves"]}
    curves = {
        groups[number]["name"]: Curve([[*point, 1] for point in zip(each["step"], each["mean"], strict=True)])
        for number, each in own.items()
    }
    spreads = {groups[number]["name"]: each["std"] for number, each in own.items()}
    last_step = max(run["step"] for number in own for run in groups[number]["runs"])
    return chart(name, curves, last_step, spreads=spreads) | {"numbers": list(own)}


def _table(results: Results) -> list[list[str]]:
    groups = results["groups"]
    columns = [["", *map(_name, groups)], ["Seeds", *(str(len(group["runs"])) for group in groups)]]
    for name in results["benchmarks"]:
        scores = [group["scores"].get(name, {}) for group in groups]
        columns.append([name, *map(_percent, scores)])
        if any("difference" in score for score in scores):
            columns.append(["Δ", *(_percent(score.get("difference"), "+") for score in scores)])
    return [list(row) for row in zip(*columns, strict=True)]


def _alignment(head: list[str]) -> list[str]:
    return ["left", *["right"] * (len(head) - 1)]


def _name(group: dict[str, Any]) -> str:
    return group["name"] + ("" if all(run["finished"] for run in group["runs"]) else " *")


def _percent(score: dict[str, Any] | None, sign: str = "") -> str:
    if not score:
        return ""
    margin = "" if score["margin"] is None else f" ± {100 * score['margin']:.1f}"
    return f"{100 * score['mean']:{sign}z.1f}{margin}{' †' if score.get('other_records') else ''}"


def _caption(results: Results) -> str:
    groups = results["groups"]
    scores = [score for group in groups for score in group["scores"].values()]
    used = {
        "*": any(_name(each) != each["name"] for each in groups),
        "†": any(each["other_records"] for each in scores),
    }
    paired = [f"Δ is the difference from {results['baseline']}, paired by record."]
    first = f"{results['metric']} times 100, with 95% intervals over seeds and records."
    if any(len(score["values"]) == 1 for score in scores):
        first += " With one seed, an interval is over records alone."
    parts = [first, *paired * any("difference" in score for score in scores)] if scores else ["No run has a score."]
    return " ".join([*parts, *(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if used[mark])])
