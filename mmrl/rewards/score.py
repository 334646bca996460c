"""What a reward returns when one number is not enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A score for part of a completion. Every token that overlaps that part gets it.

    Attributes:
        where: A quote, which stands for its first exact occurrence and is ignored if there is none, or the offsets
            ``(start, end)`` of the characters ``text[start:end]``.
        score: What each of those tokens gets. Where spans overlap, the score furthest from 0 stands.
        channel: Keeps these scores apart from the reward's others, as ``<reward>/<channel>``.
    """

    where: str | tuple[int, int]
    score: float
    channel: str | None = None


@dataclass(frozen=True)
class Score:
    """A completion's total, with scores for its parts and values to log. Any reward may return one for a number.

    Attributes:
        total: The completion's score, or None to add nothing to its reward.
        spans: Scores for parts of the text.
        tokens: One score for each sampled id, or such a list for each channel by name.
        logs: Numbers that are logged as ``<reward>/<key>`` and never trained on. ``accuracy``, or else ``acc``,
            takes the total's place in deciding whether the completion is correct.
    """

    total: float | None = None
    spans: Sequence[Span] = ()
    tokens: Sequence[float] | Mapping[str, Sequence[float]] | None = None
    logs: Mapping[str, float | None] | None = None
