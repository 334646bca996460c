"""PEPO: GRPO with credit moved toward the tokens that rely on the image."""

from typing import Any

from mmrl.credit import PEPOCredit, TokenCredit
from mmrl.credit.base import chained
from mmrl.modules.grpo import GRPO
from mmrl.objectives import SequenceMean


class PEPO(GRPO):
    """GRPO with ``PEPOCredit``, and the defaults of the authors' PEPO-G. The credit needs no extra forward pass.

    Tokens are averaged by SequenceMean. PEPO-D uses TokenMean.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        gate_alpha: How far the entropy gate may move a token's similarity, as a share of it.
        gate_temperature: Lower values put the credit on fewer tokens.
        credit: Further rules, applied after PEPO's.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
    """

    _kl_bounds = (20.0, None)
    _aggregation = SequenceMean()

    def __init__(
        self,
        model_name: str,
        *,
        gate_alpha: float = 0.05,
        gate_temperature: float = 1.8,
        credit: TokenCredit | list[TokenCredit] | None = None,
        kl_coef: float = 0.001,
        **kwargs: Any,
    ) -> None:
        rules = chained(PEPOCredit(gate_alpha, gate_temperature), credit)
        super().__init__(model_name, credit=rules, kl_coef=kl_coef, **kwargs)
