"""VPPO: DAPO on the tokens that depend most on the image."""

from typing import Any

from mmrl.credit import TokenCredit, VPPOCredit
from mmrl.credit.base import chained
from mmrl.modules.dapo import DAPO
from mmrl.objectives import LossTerm, SampledNLL


class VPPO(DAPO):
    """DAPO with ``VPPOCredit``, and the defaults of the authors' scripts. It takes one extra forward pass.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        top_fraction: The share of each completion's tokens that learn.
        scale_min: The scale of the completion that depends least on the image.
        nll_coef: The weight of the sampled tokens' negative log-prob, which holds entropy down.
        pattern_per_answer: Blacken afresh for each completion, as the authors do. Off is several times cheaper.
        exact_kl: Measure dependence over the whole vocabulary, in place of the one-sample estimate.
        credit: Further rules, applied after this method's.
        loss_terms: Further terms of the loss.
    """

    def __init__(
        self,
        model_name: str,
        *,
        top_fraction: float = 0.4,
        scale_min: float = 0.9,
        nll_coef: float = 0.06,
        pattern_per_answer: bool = True,
        exact_kl: bool = False,
        credit: TokenCredit | list[TokenCredit] | None = None,
        loss_terms: list[LossTerm] | None = None,
        **kwargs: Any,
    ) -> None:
        rule = VPPOCredit(top_fraction, scale_min, pattern_per_answer=pattern_per_answer, exact_kl=exact_kl)
        terms = [SampledNLL(nll_coef)] if nll_coef else []
        super().__init__(model_name, credit=chained(rule, credit), loss_terms=[*terms, *(loss_terms or [])], **kwargs)
