"""Turns scored spans into a score for each sampled token."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from mmrl.rewards.base import Completion
from mmrl.rewards.score import Score, Span
from mmrl.utils.token_offsets import token_ranges


def locate(span: Span, text: str) -> tuple[int, int] | None:
    """The span's offsets in the text, or None if it covers none of it."""
    if isinstance(span.where, str):
        start = text.find(span.where)
        end = start + len(span.where)
    else:
        start, end = span.where[0], min(span.where[1], len(text))
    return (start, end) if 0 <= start < end else None


def token_scores(score: Score, completion: Completion, tokenizer: Any) -> dict[str, Float[np.ndarray, "token"]]:
    """What each token gets in each channel that a checked score uses. The main channel is ""."""
    assert isinstance(score.tokens, Mapping)
    channels = {channel: np.array(values, dtype=np.float32) for channel, values in score.tokens.items()}
    found = [(span, place) for span in score.spans if (place := locate(span, completion.text))]
    if not found:
        return channels
    start = completion.episode.last_turn_start if completion.episode else 0  # the text is that turn's
    ranges = [(0, 0)] * start
    ranges += token_ranges(tokenizer, completion.ids[start:], completion.text.removeprefix(completion.prefill))
    starts, ends = np.array(ranges).reshape(-1, 2).T + len(completion.prefill)
    # Negative scores go first, so that they win a tie whatever the order in which the spans were given.
    for span, (start, end) in sorted(found, key=lambda item: item[0].score):
        channel = "" if span.channel is None else str(span.channel)
        values = channels.setdefault(channel, np.zeros(len(starts), dtype=np.float32))
        overlaps = np.maximum(starts, start) < np.minimum(ends, end)
        values[overlaps & (np.abs(values) < np.float32(abs(span.score)))] = span.score
    return channels
