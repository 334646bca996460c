"""T-GRPO, from Video-R1: GRPO with a reward for using the order of frames."""

from typing import Any

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus, LengthBonus, TemporalBonus
from mmrl.modules.grpo import GRPO
from mmrl.objectives import SequenceMean


class TGRPO(GRPO):
    """GRPO with ``TemporalBonus`` and the authors' defaults. It samples half a group more.

    The advantage is GroupAdvantage with eps 1e-4, and tokens are averaged by SequenceMean.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        temporal_bonus: What a correct completion gains when order does not hurt.
        margin: The ordered completions' accuracy must reach this times that of the shuffled ones.
        length_bonus: What a correct completion of 320 to 512 tokens gains. 0 is off.
        bonuses: Further additions to the reward.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
    """

    _kl_bounds = (10.0, None)
    _advantage = GroupAdvantage(1e-4)
    _aggregation = SequenceMean()

    def __init__(
        self,
        model_name: str,
        *,
        temporal_bonus: float = 0.3,
        margin: float = 0.8,
        length_bonus: float = 0.2,
        bonuses: list[Bonus] | None = None,
        kl_coef: float = 0.04,
        **kwargs: Any,
    ) -> None:
        own = [TemporalBonus(temporal_bonus, margin), *([LengthBonus(length_bonus)] if length_bonus else [])]
        super().__init__(model_name, bonuses=[*own, *(bonuses or [])], kl_coef=kl_coef, **kwargs)
