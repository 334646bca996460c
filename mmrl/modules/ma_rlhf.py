"""MA-RLHF: a few tokens make one action."""

from typing import Any, Literal

from mmrl.credit.gae import Unit
from mmrl.modules.ppo import PPO


class MARLHF(PPO):
    """PPO whose critic values spans of tokens. Each token keeps its own ratio, as in the authors' code.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        lam: GAE's lambda. adaptive is 1 - 1 / (1.5 L), for a completion of L units.
        gae_unit: A turn, or a span of this many tokens within a turn.
    """

    def __init__(
        self, model_name: str, *, lam: float | Literal["adaptive"] = 0.95, gae_unit: Unit = 5, **kwargs: Any
    ) -> None:
        super().__init__(model_name, lam=lam, gae_unit=gae_unit, **kwargs)
