"""StepPO: the turn is the action."""

from typing import Any

from mmrl.credit.gae import Unit
from mmrl.modules.ppo import PPO
from mmrl.objectives import Objective, TurnRatio


class StepPO(PPO):
    """PPO with one value, one advantage and one ratio for each turn, as in the authors' code.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        gamma: The discount for each unit.
        gae_unit: A turn, or a span of this many tokens within a turn.
        objective: The loss of each token. Default: TurnRatio.
    """

    def __init__(
        self,
        model_name: str,
        *,
        gamma: float = 0.99,
        gae_unit: Unit = "turn",
        objective: Objective | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, gamma=gamma, gae_unit=gae_unit, objective=objective or TurnRatio(), **kwargs)
