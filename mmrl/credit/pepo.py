"""PEPO's credit: toward the tokens whose hidden states resemble those of the vision tokens."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import row_mean, row_minmax, row_softmax


class PEPOCredit(TokenCredit):
    """Weight tokens by visual similarity, gated by entropy, and phase the weights in over the run.

    Its statistics span one completion. The weights have mean 1, and are all 1 for a text-only record.

    Args:
        gate_alpha: How far the gate may move a token's similarity, as a share of it.
        gate_temperature: Lower values put the credit on fewer tokens.
    """

    needs = ("entropy", "visual_similarity")
    needs_progress = True
    needs_media = "any"

    def __init__(self, gate_alpha: float = 0.05, gate_temperature: float = 1.8) -> None:
        require(gate_alpha >= 0, f"gate_alpha must not be negative, got {gate_alpha}. Try 0.05.")
        require(gate_temperature > 0, f"gate_temperature must be positive, got {gate_temperature}. Try 1.8.")
        self.gate_alpha = gate_alpha
        self.gate_temperature = gate_temperature

    def weights(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The weights at their full strength."""
        mask = rollouts.completion_mask
        similarity = rollouts.signals["visual_similarity"]
        joint = row_minmax(similarity, mask, 1e-6) + row_minmax(rollouts.signals["entropy"], mask, 1e-6)
        gate = 1 + self.gate_alpha * (joint - row_mean(joint, mask)).tanh()
        weights = rollouts.lengths[:, None] * row_softmax(similarity * gate / self.gate_temperature, mask)
        return weights.where(rollouts.has_media[:, None], 1) * mask

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        share = min(1.0, rollouts.progress)
        return rollouts.token_advantage * (1 - share + share * self.weights(rollouts))
