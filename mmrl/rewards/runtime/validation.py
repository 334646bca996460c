"""Rejects whatever a reward returns that cannot be trained on."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.score import Score, Span
from mmrl.utils.errors import RewardError

# This leaves room to square a sum of rewards in float32.
_LARGEST = 1e15


class _InvalidScore(Exception):
    """Its arguments are what was returned, and what to return instead."""


def as_list(results: Any, name: str, completions: Sequence[Completion]) -> Sequence[Any]:
    """What a reward returned for a batch, once it is known to hold one item for each completion."""
    results = _plain(results)
    if not _is_list(results) or len(results) != len(completions):
        got = f"{len(results)} scores" if _is_list(results) else f"a {type(results).__name__}"
        raise RewardError(
            f"The reward {name!r} returned {got} for {len(completions)} completions, in the batch that starts at "
            f"{completions[0].sample.where}. Return a list with one number, or None, for each completion."
        )
    return results


def as_score(result: Any, reward: Reward, completion: Completion) -> Score:
    """What a reward returned for one completion, in plain floats, with ``tokens`` by channel ("" for the main one)."""
    score = result if isinstance(result, Score) else Score(result)
    try:
        return Score(
            None if score.total is None else _number(score.total, reward.weight),
            _spans(score.spans),
            _tokens(score.tokens, len(completion.ids)),
            _logs(score.logs),
        )
    except _InvalidScore as error:
        got, fix = error.args
        raise RewardError(f"The reward {reward.name!r} returned {got} for {describe(completion)}. {fix}") from None


def describe(completion: Completion) -> str:
    """How error messages name a completion."""
    return f"the completion {completion.text[:60]!r} of {completion.sample.where}"


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _is_list(values: Any) -> bool:
    return isinstance(values, Sequence) and not isinstance(values, str | bytes)


def _float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def _number(value: Any, weight: float = 1.0, role: str = "") -> float:
    number = _float(value)
    if not abs(number) * max(1, abs(weight)) < _LARGEST:
        otherwise = "" if role else ", or None where the reward does not apply"
        raise _InvalidScore(f"{role}{value!r:.60}", f"Return a finite number of ordinary size{otherwise}.")
    return number


def _spans(spans: Any) -> list[Span]:
    if not _is_list(spans) or not all(isinstance(span, Span) for span in spans):
        raise _InvalidScore(f"the spans {spans!r:.60}", "Give a list of mmrl.rewards.Span.")
    return [Span(_place(s.where), _number(s.score, role="the span score "), s.channel) for s in spans]


def _place(where: Any) -> str | tuple[int, int]:
    where = _plain(where)
    if isinstance(where, str):
        return where
    is_pair = _is_list(where) and len(where) == 2 and all(isinstance(offset, Integral) for offset in where)
    if not (is_pair and 0 <= where[0] <= where[1]):
        raise _InvalidScore(f"a span at {where!r:.60}", "Give a quote, or offsets (start, end) with 0 <= start <= end.")
    return int(where[0]), int(where[1])


def _tokens(tokens: Any, count: int) -> dict[str, list[float]]:
    if tokens is None:
        return {}
    channels = {}
    for channel, given in (tokens if isinstance(tokens, Mapping) else {"": tokens}).items():
        values = _plain(given)
        if not _is_list(values) or len(values) != count:
            got = f"{len(values)} token scores" if _is_list(values) else f"the token scores {values!r:.60}"
            raise _InvalidScore(got, f"Give one for each of its {count} sampled ids, the EOS token included.")
        channels[str(channel)] = [_number(value, role="the token score ") for value in values]
    return channels


def _logs(logs: Any) -> dict[str, float]:
    if logs is not None and not isinstance(logs, Mapping):
        raise _InvalidScore(f"the logs {logs!r:.60}", "Give a dict of numbers by name.")
    # Other trainers let text stand among these, such as the answer that was read. It has no mean to log.
    numbers = {str(key): _float(value) for key, value in (logs or {}).items()}
    return {key: number for key, number in numbers.items() if abs(number) < _LARGEST}
