"""How a source asks for completions, and puts a group together from parts."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch

from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling, concatenate
from mmrl.rewards.scoring import RewardSet
from mmrl.samplers import Sampler
from mmrl.samplers.branches import Branch
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import at_least_one
from mmrl.utils.seeds import derive_seed
from mmrl.utils.tally import Tally


@dataclass(frozen=True)
class Request:
    """Completions that are wanted.

    Attributes:
        prompt: What they complete.
        count: How many.
        seed: Requests for one prompt give the same completions in a step, unless they differ in this.
    """

    prompt: Prompt
    count: int
    seed: int = 0

    def __post_init__(self) -> None:
        at_least_one(count=self.count)


class Host(Protocol):
    """What the built-in sources use of the LightningModule."""

    policy: Policy
    sampler: Sampler
    rewards: RewardSet
    ranks: Ranks
    tally: Tally
    total_updates: float

    @property
    def global_step(self) -> int: ...

    @property
    def teachers(self) -> Any: ...


class Draw:
    """A source's access to the sampler and the rewards, for one step.

    Attributes:
        sampling: The run's group size, lengths and temperature, and the step's seed.
    """

    _host: Host
    _score: Callable[[Rollouts], Rollouts]

    def __init__(
        self, sampling: Sampling, sample: Callable[[Sequence[Prompt], Sampling], Rollouts], policy: Policy | None = None
    ) -> None:
        self.sampling = sampling
        self._policy = policy
        self._sample = sample

    @property
    def step(self) -> int:
        """How many updates the run has done."""
        return self._host.global_step

    def with_group_size(self, size: int) -> Self:
        """The same, for a source that is to make a part of each group."""
        other = copy(self)
        other.sampling = replace(self.sampling, group_size=size)
        return other

    def generate(self, requests: Sequence[Request]) -> Rollouts:
        """Sample for all the requests. Those for one prompt that differ in count or seed make up one group."""
        batches: dict[tuple[int, int], list[Prompt]] = {} if requests else {(self.sampling.group_size, 0): []}
        for request in requests:
            batches.setdefault((request.count, request.seed), []).append(request.prompt)
        parts = [self._sample(prompts, self._settings(*key)) for key, prompts in batches.items()]
        if list(batches) == [(self.sampling.group_size, 0)]:
            return parts[0]
        return self.join(parts, [request.prompt for request in requests])

    def branch(self, branches: Sequence[Branch]) -> Rollouts:
        """Sample on from given ids. The completions come in the order of the branches."""
        return self._fresh(self._host.sampler.branch(self._host.policy, branches, self.sampling))

    def reward(self, rollouts: Rollouts) -> Rollouts:
        """The same completions, with their rewards. Those that have them keep them, unless a reward reads a batch."""
        waiting = (~rollouts._rewarded).nonzero()[:, 0].tolist()
        if len(rollouts) and not waiting:
            return rollouts
        if len(waiting) == len(rollouts) or any(each._may_compare() for each in self._host.rewards.rewards.values()):
            return self._score(rollouts)
        done = rollouts._rewarded.nonzero()[:, 0].tolist()
        parts = [rollouts.select(done), self._score(rollouts.select(waiting))]
        whole = concatenate(parts).select(torch.tensor([*done, *waiting]).argsort().tolist())
        return replace(whole, prompts=rollouts.prompts, group=rollouts.group)

    def join(self, parts: Sequence[Rollouts], prompts: Sequence[Prompt] = ()) -> Rollouts:
        """One group for each prompt, from the completions of all the parts. ``prompts`` gives the groups' order."""
        signals = {name for part in parts if len(part) for name in part.signals}
        # What the sampler measured of one part must be measured of the others too.
        parts = [
            part if signals <= part.signals.keys() else replace(part, rescored=torch.ones_like(part.rescored))
            for part in parts
        ]
        whole = concatenate(parts)
        present = {id(prompt) for prompt in whole.prompts}
        ordered = {id(prompt): prompt for prompt in (*prompts, *whole.prompts) if id(prompt) in present}
        index = {key: number for number, key in enumerate(ordered)}
        group = whole.group.new_tensor([index[id(prompt)] for prompt in whole.prompts])[whole.group]
        # The step's own settings, so that later stages do not depend on which request or rank came first.
        whole = replace(whole, prompts=list(ordered.values()), group=group, sampling=self.sampling)
        return whole.select(group.argsort(stable=True).tolist())

    def _fresh(self, rollouts: Rollouts) -> Rollouts:
        """Marked as sampled in this step, whose metrics they then log to."""
        rollouts.version = torch.full_like(rollouts.version, self.step)
        rollouts._tally = self._host.tally
        return rollouts

    def _settings(self, count: int, seed: int) -> Sampling:
        of_step = self.sampling.seed
        return replace(self.sampling, group_size=count, seed=derive_seed(of_step, seed) if seed else of_step)
