"""A metric over a run of any length, in bounded room, and the chart that draws it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MOST_POINTS = 400
# The plot's edges in the units of the SVG, which the pages draw 400 wide and 210 high.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 386, 10, 186
_MOST_DOTS = 40


@dataclass
class Curve:
    """When it is full, neighbouring points are averaged in pairs.

    Attributes:
        points: Each is a mean step, a mean value, and how many values it stands for.
        stride: How many values fill a point.
        first: The first value, as it was logged.
        last: The newest.
        step: The step of the newest.
    """

    points: list[list[float]] = field(default_factory=list)
    stride: int = 1
    first: float = math.nan
    last: float = math.nan
    step: int = -1

    def add(self, step: int, value: float) -> None:
        """A step counts once, so a validation that a resumed run repeats is not drawn twice."""
        if step <= self.step or not math.isfinite(value):
            return
        self.first, self.last, self.step = self.first if self.points else value, value, step
        if len(self.points) == MOST_POINTS and self.points[-1][2] == self.stride:
            self.points = [_joined(*pair) for pair in zip(self.points[::2], self.points[1::2], strict=True)]
            self.stride *= 2
        if self.points and self.points[-1][2] < self.stride:
            self.points[-1] = _joined(self.points[-1], [step, value, 1])
        else:
            self.points.append([step, value, 1])

    @property
    def total(self) -> float:
        """The sum of all the values."""
        return sum(value * count for _, value, count in self.points)


def _joined(one: list[float], other: list[float]) -> list[float]:
    count = one[2] + other[2]
    return [*((one[axis] * one[2] + other[axis] * other[2]) / count for axis in (0, 1)), count]


def chart(
    title: str,
    curves: dict[str, Curve],
    last_step: int,
    from_zero: bool = False,
    spreads: dict[str, list[float]] | None = None,
) -> dict[str, Any]:
    """Where the ticks and lines of some curves go. They are keyed by their labels, as are their points' spreads."""
    bands = {label: _band(curves[label], spread) for label, spread in (spreads or {}).items()}
    values = [value for curve in curves.values() for _, value, _ in curve.points] + [0.0] * from_zero
    values += [value for band in bands.values() for _, value in band]
    ticks, end = _ticks(min(values), max(values)), max(last_step, 1)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / end, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    lines = [
        {
            "label": label,
            "last": curve.last,
            "path": " ".join(f"{x(step)},{y(value)}" for step, value, _ in curve.points),
            "band": " ".join(f"{x(step)},{y(value)}" for step, value in bands.get(label, ())),
            "dots": [(x(s), y(v), s, v) for s, v, _ in curve.points] if len(curve.points) <= _MOST_DOTS else [],
        }
        for label, curve in curves.items()
    ]
    return {
        "title": title,
        "lines": lines,
        "left": _LEFT,
        "right": _RIGHT,
        "x_ticks": [(x(step), f"{step:,.0f}") for step in _ticks(0, end) if step <= end and step == int(step)],
        "y_ticks": [(y(value), f"{value + 0.0:.6g}") for value in ticks],
    }


def _band(curve: Curve, spread: list[float]) -> list[tuple[float, float]]:
    """Its outline: along the top, and back along the bottom."""
    pairs = list(zip(curve.points, spread, strict=True))
    return [(step, value + sign * width) for sign in (1, -1) for (step, value, _), width in pairs[::sign]]


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    size = max(abs(low), abs(high))
    if high - low <= 1e-3 * size:
        low, high = (low - size / 10, high + size / 10) if size else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= high - low)
    # Metrics are float32, in which 0.6 is a little over 0.6.
    return (gap * np.arange(math.floor(low / gap + 1e-4), math.ceil(high / gap - 1e-4) + 1)).tolist()
