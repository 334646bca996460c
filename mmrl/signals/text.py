"""Signals that mark tokens by the text that they wrote."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal
from mmrl.utils.token_offsets import token_ends, token_ranges


class PhraseMask(Signal):
    """1 on the tokens that overlap one of some phrases. Whole words match, whatever their case and spacing."""

    name = "in_phrase"

    def __init__(self, phrases: Sequence[str]) -> None:
        self.patterns = [re.compile(rf"(?=({_whole_words(phrase)}))", re.IGNORECASE) for phrase in phrases]

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        spans = [[match.span(1) for each in self.patterns for match in each.finditer(text)] for text in rollouts.texts]
        return tokens_within(spans, rollouts, models.policy.adapter.tokenizer).float()


def _whole_words(phrase: str) -> str:
    # Chinese, Japanese and Thai put no space between words, so their letters neither need nor break a boundary.
    letter = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
    words = phrase.split()
    before = rf"(?<!{letter})" if re.match(letter, words[0][0]) else ""
    after = rf"(?!{letter})" if re.match(letter, words[-1][-1]) else ""
    return before + re.sub("['\u2019]", "['\u2019]", r"\s+".join(map(re.escape, words))) + after


def tokens_within(
    spans: Sequence[Sequence[tuple[int, int]]], rollouts: Rollouts, tokenizer: Any
) -> Bool[Tensor, "batch token"]:
    """The tokens that overlap any of their completion's spans, which are offsets in its text."""
    marked = torch.zeros_like(rollouts.completion_mask, device="cpu")
    for row, (own, length) in enumerate(zip(spans, rollouts.lengths.tolist(), strict=True)):
        if own and length:
            ids = rollouts.completion_ids[row, :length].tolist()
            starts, ends = torch.tensor(token_ranges(tokenizer, ids, rollouts.texts[row])).T
            for start, end in own:
                marked[row, :length] |= starts.clamp(min=start) < ends.clamp(max=end)
    return marked.to(rollouts.completion_mask.device)


class AfterReasoning(Signal):
    """1 on the tokens after the last ``</think>``, or else from the last ``<answer>`` on. With neither, on none."""

    name = "after_reasoning"

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        found = torch.zeros(rollouts.completion_mask.shape, dtype=torch.float32)
        completions = zip(rollouts.texts, rollouts.completion_ids.tolist(), rollouts.lengths.tolist(), strict=True)
        for row, (text, ids, length) in enumerate(completions):
            reasoning, closed, _ = text.rpartition("</think>")
            start = len(reasoning + closed) if closed else text.rfind("<answer>")
            if 0 <= start < len(text):
                ends = token_ends(models.policy.adapter.tokenizer, ids[:length], text)
                found[row, :length] = torch.tensor(ends) > start
        return found.to(rollouts.completion_mask.device)


def after_reasoning(rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
    """The tokens of each final answer."""
    return (rollouts.signals[AfterReasoning.name] > 0) & rollouts.completion_mask
