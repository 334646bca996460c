"""PGPO's credit: tokens that depend on the image gain weight at the others' cost."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.dependence import DependenceCredit
from mmrl.records.rollouts import Rollouts
from mmrl.signals import HiddenVision
from mmrl.utils.errors import require
from mmrl.utils.masked import row_minmax


class PGPOCredit(DependenceCredit):
    """Damp tokens below a threshold of dependence, and boost those above it.

    This follows the abstract and a third party's reading of the paper. The authors have published no code.
    Its statistics span one completion. The weights have mean 1, and are all 1 for a text-only record.

    Args:
        threshold: Where damping turns to boosting, on dependence scaled from 0 to 1 within the completion.
        boost: What the most dependent token gains over one at the threshold.
        exact_kl: Take the divergence over the whole vocabulary, in place of the one-sample estimate.
    """

    def __init__(self, threshold: float = 0.4, boost: float = 2.0, exact_kl: bool = False) -> None:
        super().__init__(HiddenVision(), exact_kl)
        require(0 < threshold < 1, f"threshold must be between 0 and 1, got {threshold}. Try 0.4.")
        require(boost >= 0, f"boost must not be negative, got {boost}. Try 2.")
        self.threshold = threshold
        self.boost = boost

    def importance(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """Dependence, compressed and scaled from 0 to 1."""
        return row_minmax(self.dependence(rollouts).log1p(), rollouts.completion_mask, 1e-8)

    def weights(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The factor on each token."""
        importance = self.importance(rollouts)
        boosted = 1 + self.boost * (importance - self.threshold) / (1 - self.threshold)
        gate = boosted.where(importance >= self.threshold, importance / self.threshold)
        total = gate.sum(dim=1, keepdim=True)
        weights = (rollouts.lengths[:, None] * gate / total).where((total > 1e-8) & rollouts.has_media[:, None], 1)
        return weights * rollouts.completion_mask

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        weights = self.weights(rollouts)
        rollouts.log("largest_weight", weights.max())
        return rollouts.token_advantage * weights
