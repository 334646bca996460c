"""RTT's credit: each criterion of a rubric rewards or penalises the tokens that bear on it."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.spans import SpanCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import row_z


class RTTCredit(SpanCredit):
    """``A + strength * mean over criteria of z(verdict * relevance)``, as in the authors' code.

    The reward gives each criterion a channel, in which a token's score is its relevance, from 0 to 1, negated if the
    criterion is not met. Its total should be 1 if all are met, and else 0. A channel that is 0 all through a completion
    is not one of that completion's criteria.

    Its statistics span one completion, whose mean advantage does not change. Tied groups learn too.

    Args:
        strength: The weight of the tokens' term.
        reward: The name of the reward that scores the criteria.
    """

    _example = "a function that returns Score(tokens={criterion: scores})"

    def __init__(self, strength: float = 0.5, reward: str = "rubric") -> None:
        super().__init__(reward)
        require(strength > 0, f"strength must be positive, got {strength}. Try 0.5.")
        self.strength = strength

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        total = torch.zeros_like(rollouts.token_advantage)
        criteria = torch.zeros_like(rollouts.lengths)
        for scores in self.channel_scores(rollouts):
            total += row_z(scores, rollouts.completion_mask, correction=0)
            criteria += scores.any(dim=1)
        rollouts.log("criteria", criteria)
        return rollouts.token_advantage + self.strength * total / criteria.clamp(min=1)[:, None]
