"""FSPO's credit: a supported sentence is never penalised, and an unsupported one is never reinforced."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.spans import SpanCredit
from mmrl.records.rollouts import Rollouts


class FSPOCredit(SpanCredit):
    """``-A`` on each token whose verdict has the other sign, as in the authors' code. It takes no statistics.

    The reward scores each sentence of the reasoning against the record's evidence: above 0 if it is supported, below
    0 if not, and 0 if it cannot tell. Unlike in that code, tokens outside those sentences keep their advantage.

    Args:
        reward: The name of the reward that scores the sentences.
    """

    _example = "a function that returns Score(spans=[Span(sentence, 1 or -1), ...])"

    def __init__(self, reward: str = "factuality") -> None:
        super().__init__(reward)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        advantage = rollouts.token_advantage
        flipped = self.token_scores(rollouts).sign() * advantage < 0
        rollouts.log("flipped_tokens", flipped[rollouts.completion_mask])
        return torch.where(flipped, -advantage, advantage)
