"""The study's picture: the differences from GRPO, and the training reward by step and by second."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_COLOURS = ("#000000", "#0072b2", "#cc79a7", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#882255", "#999933")
_SMOOTHED = 3


def draw(results: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    gains, by_step, by_second = figure.subplots(1, 3)
    for place, ((name, each), colour) in enumerate(zip(results.items(), _COLOURS, strict=True)):
        gain = each.get("difference") or {"mean": 0, "margin": 0}
        gains.errorbar(100 * gain["mean"], place, xerr=100 * gain["margin"], fmt="o", color=colour)
        smooth = np.convolve(each["train/reward"], np.full(_SMOOTHED, 1 / _SMOOTHED), "valid")
        style = {"color": colour, "linewidth": 2.4 if name == "GRPO" else 1.3}
        by_step.plot(_SMOOTHED + np.arange(len(smooth)), smooth, **style)
        by_second.plot(each["seconds"].cumsum()[-len(smooth) :], smooth, **style)
    gains.axvline(0, color="#bbbbbb", zorder=0)
    gains.set_yticks(range(len(results)), list(results))
    gains.invert_yaxis()
    gains.set(title="Test accuracy, less GRPO's", xlabel="Points, with 95% intervals")
    by_step.set(title=f"Training reward, mean of {_SMOOTHED} steps", xlabel="Step")
    by_step.locator_params(axis="x", integer=True)
    by_second.set(title="The same, by cost", xlabel="CPU seconds")
    for axes in (gains, by_step, by_second):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
