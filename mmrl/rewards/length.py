"""Rewards that shape the length of completions. Lengths count sampled tokens, the EOS token included."""

from mmrl.rewards.base import Completion, Reward
from mmrl.utils.errors import require


class Overlong(Reward):
    """DAPO's overlong shaping: 0 until the last tokens before ``max_new_tokens``, then falling evenly to -1.

    Args:
        buffer: How many tokens that is, as a share of ``max_new_tokens``.
        weight: DAPO's penalty factor.
        name: As for every reward.
    """

    judges_answer = False
    scores_tokens = False

    def __init__(self, buffer: float = 0.2, weight: float = 1.0, name: str | None = None) -> None:
        super().__init__(weight, name)
        require(0 < buffer <= 1, f"buffer is a share of max_new_tokens, above 0 and at most 1, got {buffer}. Try 0.2.")
        self.buffer = buffer

    def score(self, completion: Completion) -> float | None:
        limit = completion.max_new_tokens
        if limit is None:
            return None
        return min(0.0, (limit - len(completion.ids)) / (self.buffer * limit) - 1)


class LengthRange(Reward):
    """1 if the completion is not truncated, and has a length within a range.

    Args:
        min_tokens: The shortest length that scores.
        max_tokens: The longest. Default: no bound.
        weight: As for every reward.
        name: As for every reward.
    """

    judges_answer = False
    scores_tokens = False

    def __init__(
        self, min_tokens: int = 0, max_tokens: int | None = None, weight: float = 1.0, name: str | None = None
    ) -> None:
        super().__init__(weight, name)
        require(
            min_tokens >= 0 and (max_tokens is None or max_tokens >= min_tokens),
            f"LengthRange needs 0 <= min_tokens <= max_tokens, got {min_tokens} and {max_tokens}.",
        )
        self.min_tokens, self.max_tokens = min_tokens, max_tokens

    def score(self, completion: Completion) -> float:
        length = len(completion.ids)
        too_long = completion.truncated or (self.max_tokens is not None and length > self.max_tokens)
        return float(length >= self.min_tokens and not too_long)
