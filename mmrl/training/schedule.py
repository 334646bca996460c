"""The learning rate over a run."""

import math
from typing import Literal

Decay = Literal["none", "linear", "cosine"]


def learning_rate_factor(update: int, warmup: int, decay: Decay, total: float) -> float:
    """The share of the full rate for an update, counted from 0. Neither the first nor the last update gets 0."""
    if update < warmup:
        return (update + 1) / (warmup + 1)
    done = min(1.0, (update - warmup) / max(1, total - warmup))
    return {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]
