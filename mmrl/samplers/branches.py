"""Completions that go on from given ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mmrl.policy.policy import Policy
from mmrl.records.insert import Tail
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.rows import padded, rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.utils.errors import at_least_one
from mmrl.utils.seeds import derive_seed


@dataclass(frozen=True)
class Branch:
    """Completions that all begin with the same ids.

    Attributes:
        prompt: What they complete.
        start: The ids. They count toward ``max_new_tokens``. If they reach it, or end in EOS, nothing is sampled.
        count: How many completions.
        seed: Branches with one prompt and start give the same completions in a step, unless they differ in this.
        max_tokens: The most to sample after the start. Default: what ``max_new_tokens`` leaves.
    """

    prompt: Prompt
    start: Sequence[int]
    count: int = 1
    seed: int = 0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        at_least_one(count=self.count, max_tokens=self.max_tokens)

    def reseeded(self) -> Prompt:
        """The prompt, with this branch's random stream."""
        if not self.start and not self.seed:
            return self.prompt
        return replace(self.prompt, stream=(*self.prompt.stream, derive_seed(self.seed, *self.start)))

    def context(self) -> Prompt:
        """That and the start as one prompt."""
        prompt = self.reseeded()
        return Tail.of(prompt, torch.tensor(self.start, dtype=torch.long)).after(prompt) if self.start else prompt

    def rest(self, sampling: Sampling, eos_ids: Sequence[int]) -> Sampling | None:
        """How to sample after the start, or None if that is a whole completion."""
        room = min(sampling.max_new_tokens - len(self.start), self.max_tokens or sampling.max_new_tokens)
        if room <= 0 or (self.start and self.start[-1] in eos_ids):
            return None
        least = min(room, max(0, sampling.min_new_tokens - len(self.start)))
        return replace(sampling, group_size=self.count, max_new_tokens=room, min_new_tokens=least)


def branched(policy: Policy, branches: Sequence[Branch], sampling: Sampling, rests: Sequence[Turn]) -> Rollouts:
    """Each start, followed by what was sampled for each of its rows. The starts' log-probs are left at 0."""
    if not branches:
        return Rollouts.empty(sampling, policy.device)
    prompts = {id(branch.prompt): branch.prompt for branch in branches}
    index = {key: number for number, key in enumerate(prompts)}
    pairs = list(zip((branch for branch in branches for _ in range(branch.count)), rests, strict=True))
    return rollouts_of(
        policy,
        list(prompts.values()),
        sampling,
        [Turn([*branch.start, *rest.ids], [0.0] * len(branch.start) + rest.logp) for branch, rest in pairs],
        group=torch.tensor([index[id(branch.prompt)] for branch, _ in pairs]),
        sampled=padded([[False] * len(branch.start) + [True] * len(rest.ids) for branch, rest in pairs], torch.bool),
        rescored=torch.tensor([bool(branch.start) for branch, _ in pairs]),
    )
