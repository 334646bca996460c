"""PGPO: DAPO with credit moved toward the tokens that depend on the image."""

from typing import Any

from mmrl.credit import PGPOCredit, TokenCredit
from mmrl.credit.base import chained
from mmrl.modules.dapo import DAPO


class PGPO(DAPO):
    """DAPO with ``PGPOCredit``, not checked against the authors' code. It takes one short extra forward pass.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        threshold: Where damping turns to boosting, on dependence scaled from 0 to 1 within the completion.
        boost: What the most dependent token gains over one at the threshold.
        exact_kl: Measure dependence over the whole vocabulary, in place of the one-sample estimate.
        credit: Further rules, applied after this method's.
        group_size: Completions per prompt.
    """

    def __init__(
        self,
        model_name: str,
        *,
        threshold: float = 0.4,
        boost: float = 2.0,
        exact_kl: bool = False,
        credit: TokenCredit | list[TokenCredit] | None = None,
        group_size: int = 5,
        **kwargs: Any,
    ) -> None:
        rules = chained(PGPOCredit(threshold, boost, exact_kl), credit)
        super().__init__(model_name, credit=rules, group_size=group_size, **kwargs)
