"""LATR."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from mmrl.records.part import Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers import NativeSampler
from mmrl.samplers.branches import Branch
from mmrl.samplers.lookahead import Forking, grow_trees
from mmrl.sources.base import Draw, Source
from mmrl.sources.wrapper import Wrapper, of_kind, share_of_group
from mmrl.utils.errors import at_least_one, require

_SHARES = {0: 1.0, 10: 0.75, 20: 0.5, 80: 0.25, 200: 0.0}
_MATHS = re.compile(r"[\d+\-*/=^()<>]+")


class LATR(Wrapper):
    """Starts a part of each group as a tree, whose branches really differ, and finishes them by plain sampling.

    Those completions are rescored: the tree is deterministic, so no importance weight exists, and one pass gives them
    the policy's own log-probs. The defaults are the authors' for Countdown.

    Args:
        source: Makes the plain part. Default: Sampled.
        shares: From each step on, the part of a group that the tree gives. Default: 1, falling to 0 at step 200.
        min_probability: The second likeliest token opens a branch if its probability is above this,
        max_gap: and within this of the first's.
        windows: At these numbers of tokens after it opens, a branch is compared with its parent. Default: 20, 30, 50.
        min_distance: It is removed, with its descendants, if their edit distance over that length is below this.
        max_tokens: The tree grows no longer than this.
    """

    traits: Traits = ("decodes_natively", "forks_cache")

    def __init__(
        self,
        source: Source | None = None,
        shares: dict[int, float] | None = None,
        min_probability: float = 0.25,
        max_gap: float = 0.15,
        windows: list[int] | None = None,
        min_distance: float = 0.4,
        max_tokens: int = 512,
    ) -> None:
        super().__init__(source)
        self.shares = dict(_SHARES if shares is None else shares)
        self.windows = list((20, 30, 50) if windows is None else windows)
        require(
            0 in self.shares and all(0 <= share <= 1 for share in self.shares.values()),
            f"shares must start at step 0, and each be from 0 to 1, as in {{0: 1, 100: 0.5}}; got {self.shares}.",
        )
        require(min(self.windows, default=0) >= 2, f"windows must list lengths of 2 or more, got {self.windows}.")
        require(0 <= min_probability < 0.5, f"min_probability must be from 0 to below 0.5, got {min_probability}.")
        for name, value in {"max_gap": max_gap, "min_distance": min_distance}.items():
            require(0 <= value <= 1, f"{name} must be from 0 to 1, got {value}.")
        at_least_one(max_tokens=max_tokens)
        self.min_probability = min_probability
        self.max_gap = max_gap
        self.min_distance = min_distance
        self.max_tokens = max_tokens

    def check(self, module: Run) -> None:
        require(module.sampling.group_size > 1, "LATR's tree needs room for two branches. Raise --model.group_size.")

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        count = share_of_group(self.shares[max(step for step in self.shares if step <= draw.step)], draw)
        if not (count and prompts):
            return self.source(prompts, draw)
        branches = []
        for prompt, starts in zip(prompts, self._trees(prompts, count, draw), strict=True):
            draw._host.tally.mean("train/tree_branches", len(starts))
            copies = [count - len(starts) + 1, *[1] * (len(starts) - 1)]  # the first branch fills the gaps
            branches += [Branch(prompt, start, n) for start, n in zip(starts, copies, strict=True)]
        tree = of_kind(draw.branch(branches), "tree")
        tree.rescored = torch.ones_like(tree.rescored)
        return draw.join([self._inner(prompts, draw, [count] * len(prompts)), tree], prompts)

    def _trees(self, prompts: Sequence[Prompt], count: int, draw: Draw) -> list[list[list[int]]]:
        policy, sampler = draw._host.policy, draw._host.sampler
        assert isinstance(sampler, NativeSampler)

        @cache
        def is_maths(token: int) -> bool:
            return bool(_MATHS.fullmatch(policy.adapter.tokenizer.decode([token]).strip()))

        ends = policy.vocabulary.eos_ids.tolist()
        forking = Forking(self.min_probability, self.max_gap, self.windows, self.min_distance, ends, is_maths)
        longest = min(self.max_tokens, draw.sampling.max_new_tokens)
        sampling = replace(draw.sampling, group_size=count, max_new_tokens=longest)
        batches = sampler._batches([policy], prompts, sampling)
        return [tree.branches for batch in batches for tree in grow_trees(policy, batch, sampling, forking)]
