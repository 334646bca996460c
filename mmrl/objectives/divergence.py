"""Advantages weighted by how far each token has moved."""

from dataclasses import replace
from typing import Any, Literal

from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.objectives.surrogate import GO_OFF_POLICY, ClippedObjective, Objective
from mmrl.records.part import Run, traits_of
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.kl import k3


class DivergenceWeighted(Objective):
    """Another objective, on the advantage ``A (1 + strength (sigmoid(slope KL) - 0.5))``.

    KL is ``k3`` of the token's log-ratio, recomputed at each update and without gradient. Built from third-party
    notes. The defaults are our reading.

    Args:
        objective: The loss that takes the weighted advantages. Default: ClippedObjective.
        strength: The weight stays within half of this from 1.
        slope: Above 0 it favours the tokens that have moved, and below 0 those that have not.
        anchor: Whether moves are measured from the policy that sampled the completions, or the reference model.
    """

    def __init__(
        self,
        objective: Objective | None = None,
        strength: float = 0.3,
        slope: float = 50.0,
        anchor: Literal["old", "reference"] = "old",
    ) -> None:
        require(0 < strength < 2, f"strength must be between 0 and 2, got {strength}. Try 0.3.")
        require(abs(slope) > 0, f"With a slope of {slope} no token is weighted. Try 50.")
        require(anchor in ("old", "reference"), f"anchor must be old or reference, got {anchor!r}.")
        self.objective = inner = objective or ClippedObjective()
        self.strength = strength
        self.slope = slope
        self.anchor = anchor
        self.needs = (*inner.needs, "ref_logp") if anchor == "reference" else inner.needs
        self.live, self.anchored_on_sampler = inner.live, inner.anchored_on_sampler
        self.aggregation, self.advantage = inner.aggregation, inner.advantage
        self.needs_progress, self.needs_media = inner.needs_progress, inner.needs_media
        self.needs_adapter, self.needs_column = inner.needs_adapter, inner.needs_column
        self.traits = tuple(traits_of(inner))

    def check(self, module: Run) -> None:
        require(
            self.anchor == "reference" or module.minibatches * module.passes > 1,
            f"With one update to a rollout no token has moved, so DivergenceWeighted has no effect. {GO_OFF_POLICY}",
        )
        self.objective.check(module)

    def state_dict(self) -> dict[str, Any]:
        return self.objective.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.objective.load_state_dict(state_dict)

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
        return self.objective.active(rollouts)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        anchor = rollouts.old_logp if self.anchor == "old" else rollouts.signals["ref_logp"]
        weight = 1 + self.strength * ((self.slope * k3(logp.detach() - anchor, cap=None)).sigmoid() - 0.5)
        return self.objective(logp, replace(rollouts, token_advantage=rollouts.token_advantage * weight))
