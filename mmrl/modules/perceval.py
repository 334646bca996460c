"""Perceval: GRPO with a penalty on the spans that a judge flags."""

from typing import Any

from mmrl.credit import PercevalCredit, TokenCredit
from mmrl.credit.base import chained
from mmrl.modules.grpo import GRPO
from mmrl.objectives import ClippedObjective, Objective
from mmrl.rewards import Reward, SpanJudge


class Perceval(GRPO):
    """GRPO with ``SpanJudge``, ``PercevalCredit`` and the authors' defaults. The judge is yours.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        judge: ``file.py:function``. It takes a ``Completion``, and returns the unsupported quotes.
        penalty: The share of the advantage's size that a flagged token loses.
        rewards: The rewards beside the judge. Default: ExactAnswer.
        credit: Further rules, applied after this method's.
        objective: The loss of each token. Default: ClippedObjective with 0.2, 0.28 and a dual clip of 3.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
    """

    def __init__(
        self,
        model_name: str,
        *,
        judge: str,
        penalty: float = 0.1,
        rewards: list[Reward | str] | None = None,
        credit: TokenCredit | list[TokenCredit] | None = None,
        objective: Objective | None = None,
        kl_coef: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model_name,
            rewards=[*(rewards or ["ExactAnswer"]), SpanJudge(judge)],
            credit=chained(PercevalCredit(penalty), credit),
            objective=objective or ClippedObjective(0.2, 0.28, 3.0),
            kl_coef=kl_coef,
            **kwargs,
        )
