"""EGSPO's credit: uncertain tokens get the full update, and the others a weaker one of the same sign."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import row_top, share_of


class EGSPOCredit(TokenCredit):
    """Keep the advantage of the tokens of highest entropy, and scale the others by ``p (1 - p)``.

    This is our reading of the abstract. The choice spans one completion. The paper's SFT warm-up is left out.

    Args:
        top_fraction: The share of each completion's tokens that keep their advantage.
    """

    needs = ("entropy", "logp")

    def __init__(self, top_fraction: float = 0.1) -> None:
        require(0 < top_fraction <= 1, f"top_fraction must be above 0 and at most 1, got {top_fraction}. Try 0.1.")
        self.top_fraction = top_fraction

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, p = rollouts.completion_mask, rollouts.signals["logp"].exp()
        top = row_top(rollouts.signals["entropy"], mask, share_of(rollouts.lengths, self.top_fraction, round_up=True))
        return rollouts.token_advantage * (p * (1 - p)).where(mask & ~top, 1)
