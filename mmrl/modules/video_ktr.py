"""Video-KTR: GRPO on the key tokens alone."""

from typing import Any

from mmrl.advantages import GroupAdvantage
from mmrl.credit import TokenCredit, VideoKTRCredit
from mmrl.credit.base import chained
from mmrl.modules.grpo import GRPO
from mmrl.objectives import SequenceMean


class VideoKTR(GRPO):
    """GRPO with ``VideoKTRCredit`` and the authors' defaults. It takes two extra forward passes, and one on images.

    The advantage is GroupAdvantage with eps 1e-4, and tokens are averaged by SequenceMean.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        entropy_ratio: The share of tokens chosen by entropy.
        visual_ratio: The share chosen by dependence on the frames.
        temporal_ratio: The share chosen by dependence on their order.
        credit: Further rules, applied after this method's.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
    """

    _kl_bounds = (10.0, None)
    _advantage = GroupAdvantage(1e-4)
    _aggregation = SequenceMean()

    def __init__(
        self,
        model_name: str,
        *,
        entropy_ratio: float = 0.2,
        visual_ratio: float = 0.2,
        temporal_ratio: float = 0.2,
        credit: TokenCredit | list[TokenCredit] | None = None,
        kl_coef: float = 0.04,
        **kwargs: Any,
    ) -> None:
        rules = chained(VideoKTRCredit(entropy_ratio, visual_ratio, temporal_ratio), credit)
        super().__init__(model_name, credit=rules, kl_coef=kl_coef, **kwargs)
