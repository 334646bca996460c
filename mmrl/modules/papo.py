"""PAPO: GRPO with a loss for ignoring the image."""

from typing import Any

from mmrl.modules.grpo import GRPO
from mmrl.objectives import ClippedObjective, LossTerm, Objective, PerceptionLoss


class PAPO(GRPO):
    """GRPO with ``PerceptionLoss``, and the authors' defaults at 3B. It takes one extra forward pass.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        gamma: The weight of the divergence from the policy with patches blackened.
        eta: The weight of the sampled tokens' negative log-prob. The authors use 0.05 at 7B.
        through_blackened: Let the gradient flow through the blackened view too, where eta then also acts.
        loss_terms: Further terms of the loss.
        objective: The loss of each token. Default: ClippedObjective with 0.2, 0.3 and a dual clip of 3.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
    """

    def __init__(
        self,
        model_name: str,
        *,
        gamma: float = 0.02,
        eta: float = 0.0,
        through_blackened: bool = False,
        loss_terms: list[LossTerm] | None = None,
        objective: Objective | None = None,
        kl_coef: float = 0.01,
        **kwargs: Any,
    ) -> None:
        term = PerceptionLoss(gamma, eta, eta * through_blackened, through_blackened=through_blackened)
        super().__init__(
            model_name,
            loss_terms=[term, *(loss_terms or [])],
            objective=objective or ClippedObjective(0.2, 0.3, 3.0),
            kl_coef=kl_coef,
            **kwargs,
        )
