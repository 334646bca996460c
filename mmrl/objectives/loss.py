"""The whole loss of an update, put together from its parts."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.objectives.aggregation import Aggregation
from mmrl.objectives.correction import Correction
from mmrl.objectives.surrogate import Objective
from mmrl.objectives.terms import LossTerm
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Signal
from mmrl.utils.errors import ConfigError


@dataclass
class Loss:
    """The surrogate plus each term, under one average."""

    objective: Objective
    aggregation: Aggregation
    terms: list[LossTerm]
    correction: Correction | None = None

    @property
    def live(self) -> list[str | Signal]:
        """The signals that must be measured with each micro-batch."""
        return [*self.objective.live, *(signal for term in self.terms for signal in term.live)]

    def active(self, rollouts: Rollouts) -> Bool[Tensor, "batch"]:
        """The completions that can add to the gradient. The others need no forward pass."""
        tokens = rollouts.loss_mask if self.terms else rollouts.loss_mask & self.objective.active(rollouts)
        return tokens.any(dim=1)

    def __call__(
        self, logp: Float[Tensor, "batch token"], rollouts: Rollouts, weights: Float[Tensor, "batch token"]
    ) -> dict[str, Float[Tensor, ""]]:
        """A micro-batch's share of the loss, as ``loss``, and of each term's mean, by its name.

        ``weights`` are its rows of the aggregation's weights for the whole update.
        """

        def average(values: Float[Tensor, "batch token"]) -> Float[Tensor, ""]:
            return torch.where(rollouts.loss_mask, values * weights, 0).sum()

        surrogate = _per_token(self.objective(logp, rollouts), logp, f"The objective {type(self.objective).__name__}")
        parts = {"loss": average(surrogate * self.correction(rollouts) if self.correction else surrogate)}
        for term in self.terms:
            parts[term.name] = average(_per_token(term(logp, rollouts), logp, f"The loss term {term.name!r}"))
            parts["loss"] = parts["loss"] + term.coef * parts[term.name]
        return parts


def _per_token(values: object, logp: Float[Tensor, "batch token"], source: str) -> Float[Tensor, "batch token"]:
    if not isinstance(values, Tensor) or values.shape != logp.shape:
        found = f"has shape {list(values.shape)}" if isinstance(values, Tensor) else f"gave {type(values).__name__}"
        raise ConfigError(
            f"{source} {found}. Return one value for each token, {list(logp.shape)}: "
            "mmrl takes the mean, so that micro-batches and ranks cannot change it."
        )
    return values
