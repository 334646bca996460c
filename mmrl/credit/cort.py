"""CoRT's credit: toward the tokens that the rubric in the prompt made likelier."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.rubric import RubricFreeLogp
from mmrl.utils.errors import require
from mmrl.utils.masked import row_mean


class CoRTCredit(TokenCredit):
    """Weight tokens by ``1 + strength * ramp * (sigmoid(logp - logp without the rubric) - 0.5)``.

    The abstract and a third party's notes give a bounded contrast and a smoothstep ramp. The sigmoid and the defaults
    are our reading. Its statistics span one completion. The weights have mean 1, and are all 1 without a rubric.

    Args:
        strength: The range of the weights, once they are phased in.
        ramp_steps: Updates over which they are phased in.
        column: The records' column that holds the rubric as it stands in the prompt: a text, or a list of texts.
    """

    traits: Traits = ("edits_prompt",)

    def __init__(self, strength: float = 0.5, ramp_steps: int = 100, column: str = "rubric") -> None:
        require(0 < strength < 2, f"strength must be between 0 and 2, got {strength}. Try 0.5.")
        require(ramp_steps >= 0, f"ramp_steps must not be negative, got {ramp_steps}. Try 100.")
        self.strength = strength
        self.ramp_steps = ramp_steps
        self.column = self.needs_column = column
        self.needs = ("logp", RubricFreeLogp(column))

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, u = rollouts.completion_mask, min(1.0, rollouts.step / self.ramp_steps) if self.ramp_steps else 1.0
        contrast = (rollouts.signals["logp"] - rollouts.signals[RubricFreeLogp.name]).sigmoid() - 0.5
        weights = 1 + self.strength * (3 * u**2 - 2 * u**3) * contrast
        return rollouts.token_advantage * (weights / row_mean(weights, mask)).where(mask, 0)
