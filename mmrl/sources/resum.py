"""ReSum."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from mmrl.records.part import Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.branches import Branch
from mmrl.sources.base import Draw, Source
from mmrl.sources.wrapper import Wrapper
from mmrl.utils.errors import at_least_one, not_negative, require
from mmrl.utils.masked import pooled
from mmrl.utils.seeds import derive_seed
from mmrl.utils.token_offsets import token_ends

_PHRASES = ("In summary", "To summarize", "To sum up", "To recap", "So far")
_SHORTEST = 10
_NATURAL, _AFTER_NATURAL, _AFTER_INJECTED = "summarising", "before_summary", "after_phrase"
_EPS = 1e-4


class ReSum(Wrapper):
    """Pays a completion that sums up on its way, and takes its group's baseline from continuations too.

    Each completion is cut just before its summary, or else at its half, where a phrase is put in. Continuations from
    there enter the group's mean and standard deviation, and are not trained. So all that is trained is on-policy.
    It follows the authors' code, which does less than their abstract says, and has mmrl's own phrases.

    Args:
        source: Makes the groups. Default: Sampled.
        phrases: What starts a summary, in any case. Default: "In summary", "To sum up" and the like.
        continuations: From each cut. At 0 the advantage is the run's own.
        max_tokens: The most in a continuation.
        min_tokens_after: A phrase counts if the completion has this many tokens from there on.
        bonus: Added to the advantage of a completion that has such a phrase.
        weight: That of its continuations in the baseline. All else weighs 1.
    """

    traits: Traits = ("assumes_z_score", "learns_from_ties", "reads_reward", "sets_advantage")

    def __init__(
        self,
        source: Source | None = None,
        phrases: list[str] | None = None,
        continuations: int = 2,
        max_tokens: int = 256,
        min_tokens_after: int = 64,
        bonus: float = 0.3,
        weight: float = 2.0,
    ) -> None:
        super().__init__(source)
        self.phrases = list(_PHRASES if phrases is None else phrases)
        require(bool(self.phrases) and all(map(str.strip, self.phrases)), "phrases must list some text to look for.")
        not_negative(continuations=continuations, min_tokens_after=min_tokens_after, bonus=bonus, weight=weight)
        at_least_one(max_tokens=max_tokens)
        self.continuations = continuations
        self.max_tokens = max_tokens
        self.min_tokens_after = min_tokens_after
        self.bonus = bonus
        self.weight = weight
        self._phrase = re.compile(rf"(?<![a-z])(?:{'|'.join(map(re.escape, self.phrases))})(?![a-z])", re.IGNORECASE)

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        found, tokenizer = self.source(prompts, draw), draw._host.policy.adapter.tokenizer
        branches, kinds = [], []
        columns = (found.completion_ids, found.lengths, found.group)
        for row, (ids, length, index) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
            if found.kinds[row] or length < _SHORTEST:  # what another source made is no evidence of a habit
                continue
            prompt, ids, number = found.prompts[index], ids[:length], row - found.group.tolist().index(index)
            if (cut := self._summary_at(ids, tokenizer)) is None:
                phrase = self.phrases[derive_seed(draw.sampling.seed, prompt.seed, number) % len(self.phrases)]
                start = ids[: length // 2] + tokenizer.encode(f" {phrase}", add_special_tokens=False)
            else:
                found.kinds[row], start = _NATURAL, ids[:cut]
            found.log("summary_share", cut is not None)
            if self.continuations:
                start = start[: draw.sampling.max_new_tokens]
                branches.append(Branch(prompt, start, self.continuations, number + 1, self.max_tokens))
                kinds += [_AFTER_INJECTED if cut is None else _AFTER_NATURAL] * self.continuations
        continued = draw.branch(branches)
        continued.kinds, continued.trained = kinds, torch.zeros_like(continued.trained)
        return draw.join([found, continued], prompts)

    def _summary_at(self, ids: list[int], tokenizer: Any) -> int | None:
        """How many tokens come before the first phrase, if enough follow."""
        text = tokenizer.decode(ids, skip_special_tokens=True)
        if not (match := self._phrase.search(text)):
            return None
        before = sum(end <= match.start() for end in token_ends(tokenizer, ids, text))
        return before if len(ids) - before >= self.min_tokens_after else None

    def after_advantages(self, rollouts: Rollouts, draw: Draw) -> None:
        advantage, reward, group = rollouts.advantage, rollouts.reward, rollouts.group
        if self.continuations and len(rollouts):
            counted = rollouts.counted & ~reward.isnan()
            weights = reward.new_tensor([self.weight if k == _AFTER_NATURAL else 1 for k in rollouts.kinds]) * counted
            weights /= pooled(weights, group, "sum").clamp(min=_EPS)
            centred = (reward - pooled(weights * reward.nan_to_num(), group, "sum")).nan_to_num()
            std = pooled(weights * centred.square(), group, "sum").sqrt()
            advantage = (centred / (std + _EPS)).where(counted, advantage)
        rollouts.set_advantage(advantage + self.bonus * reward.new_tensor([k == _NATURAL for k in rollouts.kinds]))
