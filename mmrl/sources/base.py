"""The interface of a source, and how it asks the sampler for completions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mmrl.policy.policy import Policy
from mmrl.records.part import Part, traits_of
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling, concatenate
from mmrl.utils.errors import at_least_one
from mmrl.utils.seeds import derive_seed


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


class Draw:
    """A source's access to the sampler, for one step.

    Attributes:
        sampling: The run's group size, lengths and temperature, and the step's seed.
    """

    def __init__(
        self, sampling: Sampling, sample: Callable[[Sequence[Prompt], Sampling], Rollouts], policy: Policy | None = None
    ) -> None:
        self.sampling = sampling
        self._policy = policy
        self._sample = sample

    def generate(self, requests: Sequence[Request]) -> Rollouts:
        """Sample for all the requests. Those for one prompt that differ in count or seed make up one group."""
        batches: dict[tuple[int, int], list[Prompt]] = {} if requests else {(self.sampling.group_size, 0): []}
        for request in requests:
            batches.setdefault((request.count, request.seed), []).append(request.prompt)
        parts = [self._sample(prompts, self._settings(*key)) for key, prompts in batches.items()]
        if list(batches) == [(self.sampling.group_size, 0)]:
            return parts[0]
        # The step's own settings, so that later stages do not depend on which request or rank came first.
        return replace(_regrouped(concatenate(parts)), sampling=self.sampling)

    def _settings(self, count: int, seed: int) -> Sampling:
        of_step = self.sampling.seed
        return replace(self.sampling, group_size=count, seed=derive_seed(of_step, seed) if seed else of_step)


def _regrouped(rollouts: Rollouts) -> Rollouts:
    prompts = {id(prompt): prompt for prompt in rollouts.prompts}
    index = {key: number for number, key in enumerate(prompts)}
    group = rollouts.group.new_tensor([index[id(prompt)] for prompt in rollouts.prompts])[rollouts.group]
    return replace(rollouts, prompts=list(prompts.values()), group=group).select(group.argsort(stable=True).tolist())


class Source(Part, ABC):
    """Makes the completions that a step learns from. Validation uses the sampler directly."""

    responses: Literal["required", "pair"] = "required"  # what a record must hold, if the source is recorded

    @property
    def recorded(self) -> bool:
        """Whether the records hold the completions, so that training needs no sampler."""
        return "gives_responses" in traits_of(self)

    @abstractmethod
    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        """Completions for this rank's prompts, of which there may be none. The rewards score them afterwards."""
