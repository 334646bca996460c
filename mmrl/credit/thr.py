"""THR's credit: only the tokens that bear most on the likelihood of the correct completions learn."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.hidden_reward import HiddenReward
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_any, pool_range, row_mean


class THRCredit(TokenCredit):
    """``A (1 + lean * sign(THR))`` where the size of the token hidden reward is above a threshold, and else 0.

    This follows a third party's notes. The threshold is our reading: the least mean THR of a correct completion, and at
    least 0. Its statistics span one prompt's group. A group without a correct completion keeps its advantage.

    Args:
        lean: Above 0 it favours exploitation, and below 0 exploration.
    """

    traits: Traits = ("reads_correct",)
    needs = (HiddenReward(),)

    def __init__(self, lean: float = 0.1) -> None:
        require(-1 <= lean <= 1, f"lean must be from -1 to 1, got {lean}. Try 0.1, or -0.1 to explore.")
        self.lean = lean

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, score, group = rollouts.completion_mask, rollouts.signals[HiddenReward.name], rollouts.group
        correct = rollouts.correct & (rollouts.lengths > 0)
        threshold, _ = pool_range(row_mean(score, mask)[:, 0], correct, group)
        dominant, judged = score.abs() > threshold.clamp(min=0)[:, None], mask & pool_any(correct, group)[:, None]
        rollouts.log("dominant_tokens", dominant[judged])
        return rollouts.token_advantage * ((1 + self.lean * score.sign()) * dominant).where(judged, 1)
