"""RL-ZVP's credit: a group whose rewards tie still learns, by the entropy of its tokens."""

from jaxtyping import Float
from torch import Tensor

from mmrl.advantages import tied
from mmrl.credit.base import TokenCredit
from mmrl.credit.outcome import scored
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import row_max


class RLZVPCredit(TokenCredit):
    """In a tied group, ``strength * H`` if the completions are correct, and else ``-strength * (max H - H)``.

    This follows the paper, which averages the loss per completion. Correct means an accuracy above 0, so a
    format reward does not count. The maximum spans one completion. Other groups keep their advantage.

    Args:
        strength: The advantage for one nat of entropy.
    """

    traits: Traits = ("learns_from_ties",)
    needs = ("entropy",)

    def __init__(self, strength: float = 0.1) -> None:
        require(strength > 0, f"strength must be positive, got {strength}. Try 0.1.")
        self.strength = strength

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, entropy = rollouts.completion_mask, rollouts.signals["entropy"]
        signed = entropy.where(rollouts.accuracy[:, None] > 0, entropy - row_max(entropy, mask))
        in_tie = tied(rollouts.reward, rollouts.group) & scored(rollouts)
        return rollouts.token_advantage + self.strength * signed.where(mask & in_tie[:, None], 0)
