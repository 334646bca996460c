"""What the callbacks that hold entropy at a target have in common."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require

from .conflicts import KeepsEntropy, others

Schedule = float | list[float]


def mean_entropy(rollouts: Rollouts) -> Float[Tensor, ""]:
    """The mean over all sampled tokens, whether or not the loss covers them."""
    return rollouts.signals["entropy"][rollouts.completion_mask].mean()


class EntropyController(KeepsEntropy):
    """Compares each rollout's entropy with a target, which it logs as ``train/entropy_target``.

    The target is in nats a token, or a share of ``start``. A list is a piecewise linear schedule over the run.

    Attributes:
        gate: Whether the last rollout's entropy was below the target.
        start: The first rollout's entropy.
    """

    needs = ("entropy",)

    def __init__(self, target: Schedule | None, target_share: Schedule | None, default: float) -> None:
        name = type(self).__name__
        require(target is None or target_share is None, f"{name} takes target or target_share. Remove one of them.")
        given = next(each for each in (target, target_share, default) if each is not None)
        self.schedule = [float(value) for value in np.atleast_1d(given)]
        self.relative = target_share is not None
        require(
            bool(self.schedule) and all(0 <= value < math.inf for value in self.schedule) and max(self.schedule) > 0,
            f"{name}'s target must be a positive number, or a list of them that may include 0; got {given}.",
        )
        self.needs_progress = len(self.schedule) > 1
        self.gate = False
        self.start: float | None = None

    def check(self, trainer: Trainer, pl_module: Any) -> None:
        super().check(trainer, pl_module)
        most = math.log(len(pl_module.preparer.adapter.tokenizer))
        require(
            self.relative or max(self.schedule) < most,
            f"{type(self).__name__}'s target is in nats a token, and this model's entropy cannot pass {most:.1f}. "
            "Lower it, or give target_share.",
        )
        for other in others(self, trainer, EntropyController):
            require(
                (other.schedule, other.relative) == (self.schedule, self.relative),
                f"{type(self).__name__} and {type(other).__name__} have different targets, and entropy cannot stay at "
                "both. Give them the same target, or remove one.",
            )

    def observe(self, rollouts: Rollouts, progress: float) -> int | None:
        """Set the gate from a whole rollout. Returns the sign of target less entropy, or None if that is not finite."""
        entropy = mean_entropy(rollouts)
        if not entropy.isfinite():
            return None
        if self.start is None:
            self.start = entropy.item()
        target = float(np.interp(progress, np.linspace(0, 1, len(self.schedule)), self.schedule))
        target *= self.start if self.relative else 1
        rollouts.log("entropy_target", target)
        self.gate = bool(entropy < target)
        return int(self.gate) - int(entropy > target)

    def state_dict(self) -> dict[str, Any]:
        return {"gate": self.gate, "start": self.start}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.gate, self.start = state_dict["gate"], state_dict["start"]
