"""Terms that are added to the policy loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.ratios import high_entropy
from mmrl.records.part import Part, Run
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Signal
from mmrl.utils.errors import not_negative, positive, require
from mmrl.utils.kl import k3


class LossTerm(Part, ABC):
    """A further loss for each token. It is averaged as the policy loss is, and acts even where the advantage is 0.

    Attributes:
        name: Its mean is logged as ``train/<name>``.
        coef: The loss gains this times the term.
        live: The signals that are recomputed under the current policy, with their gradient.
    """

    name: str
    coef: float
    live: Sequence[str | Signal] = ()

    def check(self, module: Run) -> None:
        kind = type(self).__name__
        require(hasattr(self, "name") and hasattr(self, "coef"), f"The loss term {kind} must set `name` and `coef`.")
        names = [getattr(part, "name", None) for part in module.parts if isinstance(part, LossTerm)]
        require(
            ["loss", *names].count(self.name) == 1,
            f"{kind} is named {self.name!r}, as another part of the loss is. If --model has this term already, take "
            "it out of --model.loss_terms. Otherwise give it another `name`.",
        )

    @abstractmethod
    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The term, given the current policy's log-probs for a micro-batch."""


class ReferenceKL(LossTerm):
    """An estimate of the KL divergence from the reference model, from ``d = logp - ref_logp``.

    ``kl_coef`` adds the ``k3`` one. It is logged as ``train/kl``, and the others as ``train/kl_k1`` or ``train/kl_k2``.

    Args:
        coef: Its weight. At 0 it is only logged.
        limit: For ``k3``, d is clamped to this size.
        cap: For ``k3``, the most that one token adds. null is no bound.
        estimator: ``k1`` is d, ``k2`` is ``d^2 / 2``, and ``k3`` is ``exp(-d) + d - 1``.
        entropy_quantile: Spare the tokens whose entropy is above this quantile of their completion's, as ASPO does.
    """

    def __init__(
        self,
        coef: float = 0.04,
        limit: float = 20.0,
        cap: float | None = 10.0,
        estimator: Literal["k1", "k2", "k3"] = "k3",
        entropy_quantile: float = 1.0,
    ) -> None:
        not_negative(coef=coef)
        positive(limit=limit, cap=1 if cap is None else cap)
        require(estimator in ("k1", "k2", "k3"), f"estimator must be k1, k2 or k3, got {estimator!r}.")
        require(estimator == "k3" or (limit, cap) == (20, 10), "limit and cap bound k3 alone. Take them out.")
        require(0 <= entropy_quantile <= 1, f"entropy_quantile must be from 0 to 1, got {entropy_quantile}. Try 0.8.")
        self.name = "kl" if estimator == "k3" else f"kl_{estimator}"
        self.needs = ("ref_logp",) if entropy_quantile == 1 else ("ref_logp", "entropy")
        self.traits = ("penalises_kl",) if coef else ()
        self.coef = coef
        self.limit = limit
        self.cap = cap
        self.estimator = estimator
        self.entropy_quantile = entropy_quantile

    def check(self, module: Run) -> None:
        require(
            self.estimator != "k1" or not self.coef,
            "As a loss, k1 has an expected gradient of 0, so it only adds noise. Use k2 or k3, or log it with coef 0.",
        )
        others = [term for term in module.parts if isinstance(term, ReferenceKL) and term is not self]
        require(
            not any(term.name == self.name or (term.coef and self.coef) for term in others),
            "The KL divergence is in the loss twice. List ReferenceKL once, and set --model.kl_coef 0 beside it.",
        )

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        d = logp - rollouts.signals["ref_logp"]
        kl = k3(-d, self.limit, self.cap) if self.estimator == "k3" else d if self.estimator == "k1" else d.square() / 2
        return kl if self.entropy_quantile == 1 else kl * ~high_entropy(rollouts, self.entropy_quantile)
