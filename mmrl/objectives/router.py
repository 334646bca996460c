"""The load-balancing loss of a mixture of experts."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.objectives.terms import LossTerm
from mmrl.policy.routers import has_experts
from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, require


class RouterLoss(LossTerm):
    """Switch Transformer's load-balancing loss, as transformers computes it with the whole update as one batch.

    It is ``experts * sum(f * p)``, where f is the share of tokens that an expert gets and p its mean probability, both
    over all layers and over prompts and completions. An even load gives the number of experts per token.

    Args:
        coef: Its weight, transformers' ``router_aux_loss_coef``. At 0 it is only logged, as ``train/router_loss``.
    """

    name = "router_loss"

    def __init__(self, coef: float = 0.001) -> None:
        not_negative(coef=coef)
        self.coef = coef

    def check(self, module: Run) -> None:
        super().check(module)
        config = module.preparer.adapter.config
        require(
            has_experts(config),
            f"RouterLoss is for mixtures of experts, and this {config.model_type} model has none. "
            "Take it out of --model.loss_terms.",
        )

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """Nothing of it belongs to one token of a completion, so no aggregation applies. See ``share``."""
        return torch.zeros_like(logp)

    def share(
        self, probabilities: Float[Tensor, "expert"], counts: Int[Tensor, "router expert"], tokens: int
    ) -> Float[Tensor, ""]:
        """A micro-batch's part of the loss, from its own summed probabilities and the whole update's counts."""
        rows = float(len(counts) * tokens)
        return len(probabilities) * (counts.sum(dim=0) / rows * probabilities / rows).sum()
