"""All that a run's report shows, and its page."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmrl.pages.curves import Curve, chart
from mmrl.pages.excerpts import MOST_TOKENS, Excerpt
from mmrl.pages.writing import render
from mmrl.utils.formats import FORMAT_VERSION, check_format

MOST_STEPS = 6
_MOST_CURVES = 100
_MOST_LINES = 6
# Each chart's title, and the metrics on it.
_CHARTS = {
    "Reward": r"(train|val)/reward",
    "Entropy": r"(train|val)/entropy|train/entropy_target",
    "Teacher gap": r"train/teacher_(abs_)?gap",
    "Completion length": r"(train|val)/length",
    "Validation": r"val/pass@\d+",
    "Each reward": r"train/reward/[^/]+",
    "Seconds a step": r"time/.+",
}
_HEADLINES = {
    "val/pass@1": "Held-out accuracy",
    "test/pass@1": "Test accuracy",
    "val/reward": "Held-out reward",
    "test/reward": "Test reward",
    "train/reward": "Training reward",
    "train/teacher_abs_gap": "Gap to the teacher",
    "train/entropy": "Entropy",
    "train/length": "Completion length",
}


class _Panel:
    """One step's completions, as HTML."""

    def __init__(self, excerpts: list[Excerpt]) -> None:
        self.excerpts = excerpts
        self.most_entropy = max((_largest(each, "entropy") for each in excerpts), default=0.0)
        self._html = render("completions.html", excerpts=excerpts, largest=_largest, gap_at=MOST_TOKENS // 2)

    def __html__(self) -> str:
        """Tells Jinja that this has been escaped."""
        return self._html


@dataclass
class History:
    """It stays within a fixed size, however long the run.

    Attributes:
        curves: Each metric, by its name.
        training: Completions by step: the first, the newest, and a few spread between.
        evaluation: Held-out completions by step: the first and the newest.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
    training: dict[int, list[Excerpt]] = field(default_factory=dict)
    evaluation: dict[int, list[Excerpt]] = field(default_factory=dict)
    _rendered: list[_Panel] = field(default_factory=list, repr=False)

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            charted = any(re.fullmatch(pattern, name) for pattern in _CHARTS.values())
            if math.isfinite(value) and (name in self.curves or charted or len(self.curves) < _MOST_CURVES):
                self.curves.setdefault(name, Curve()).add(step, value)

    def add_training(self, step: int, excerpts: list[Excerpt]) -> None:
        self.training[step] = excerpts
        if len(steps := sorted(self.training)) > MOST_STEPS:
            # The one whose loss leaves the smallest gap.
            del self.training[steps[min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])]]

    def add_evaluation(self, step: int, excerpts: list[Excerpt]) -> None:
        self.evaluation = dict(list(self.evaluation.items())[:1]) | {step: excerpts}

    def state(self) -> dict[str, Any]:
        """As plain values. Excerpts never change, so they need no copying."""
        curves = {name: vars(curve) | {"points": list(curve.points)} for name, curve in self.curves.items()}
        excerpts = {"training": dict(self.training), "evaluation": dict(self.evaluation)}
        return {"curves": curves, **excerpts, "format_version": FORMAT_VERSION}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "History":
        check_format(state["format_version"], "The checkpoint's report")
        curves = {name: Curve(**values) for name, values in state["curves"].items()}
        return cls(curves, dict(state["training"]), dict(state["evaluation"]))

    def as_page(self, run: Mapping[str, Any]) -> str:
        """The HTML. ``run`` has what the heading says."""
        charts, rest = [], dict(self.curves)
        for title, pattern in _CHARTS.items() if self.training else ():
            names = sorted((name for name in rest if re.fullmatch(pattern, name)), key=_order)[:_MOST_LINES]
            if lines := {_label(title, name): rest.pop(name) for name in names}:
                charts.append(chart(title, lines, run["step"], from_zero=title != "Teacher gap"))
        others = [chart(name, {"last": rest[name]}, run["step"]) for name in sorted(rest)] if self.training else []
        training = {step: self._panel(excerpts) for step, excerpts in self.training.items()}
        evaluation = {step: self._panel(excerpts) for step, excerpts in self.evaluation.items()}
        self._rendered = [*training.values(), *evaluation.values()]
        return render(
            "report.html",
            run=run,
            history=self,
            headlines={label: self.curves[name] for name, label in _HEADLINES.items() if name in self.curves},
            charts=charts,
            others=others,
            phases=self._phases(),
            training=training,
            evaluation=evaluation,
            has_gap=any(
                "gap" in each for step in self.training.values() for group in step for each in group["answers"]
            ),
            entropy_scale=max([0.05, *(panel.most_entropy for panel in self._rendered)]),
        )

    def _panel(self, excerpts: list[Excerpt]) -> _Panel:
        """Long completions are most of a page's cost, so each step's are rendered once."""
        return next((panel for panel in self._rendered if panel.excerpts is excerpts), None) or _Panel(excerpts)

    def _phases(self) -> list[dict[str, Any]]:
        """Each phase's mean seconds, and its share of the time that steps took."""
        if (whole := self.curves.get("time/step")) is None:
            return []
        names = sorted((name for name in self.curves if name.startswith("time/") and name != "time/step"), key=_order)
        totals = {name.removeprefix("time/"): self.curves[name].total for name in names}
        # On several ranks each phase is that of the slowest, so the phases may add up to more than the step.
        totals["other"] = max(0.0, whole.total - sum(totals.values()))
        steps, seconds = sum(count for _, _, count in whole.points), sum(totals.values()) or 1.0
        return [{"name": name, "mean": total / steps, "share": total / seconds} for name, total in totals.items()]


def _order(name: str) -> tuple[Any, ...]:
    """Phases as a step runs them, training before validation, and pass@2 before pass@16."""
    phases = ["time/sample", "time/reward", "time/signals", "time/update"]
    last = name in ("time/step", "train/entropy_target")
    return last, phases.index(name) if name in phases else len(phases), name.startswith("val/"), len(name), name


def _label(title: str, name: str) -> str:
    if name == "train/entropy_target":
        return "target"
    return name.partition("/")[0] if title in ("Reward", "Entropy", "Completion length") else name.rpartition("/")[2]


def _largest(excerpt: Excerpt, name: str) -> float:
    values = (abs(value) for each in excerpt["answers"] for value in each.get(name, ()))
    return max(filter(math.isfinite, values), default=0.0)
