"""What every sampler offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from mmrl.policy.origin import Origin
from mmrl.policy.policy import Policy
from mmrl.policy.preparer import Preparer
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.branches import Branch, branched
from mmrl.samplers.turns import ByPrompt, Turn, Turns, TurnsByPrompt
from mmrl.scaling.ranks import Ranks
from mmrl.utils.arguments import KeepsArguments


class SamplerRun(Protocol):
    """What a sampler may read of the LightningModule."""

    sampling: Sampling
    val_sampling: Sampling
    max_prompt_tokens: int | None
    ranks: Ranks

    @property
    def origin(self) -> Origin: ...

    @property
    def preparer(self) -> Preparer: ...

    @property
    def trainer(self) -> Any: ...


class Sampler(KeepsArguments, ABC):
    """Generates completions. It ignores the sampling defaults that a checkpoint ships."""

    def check(self, module: SamplerRun) -> None:
        """Raise a ``ConfigError`` if it cannot work with the module's other options. No weights are loaded yet."""
        return

    def serving(self, policy: Policy, ranks: Ranks) -> AbstractContextManager[None]:
        """Prepare to sample from the current weights. Every rank enters this, and calls within it."""
        return policy.gathered()

    def turns(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[tuple[int, Turns]]:
        """For episodes: how many of the next prompts make a batch, and the batch. Each is finished before the next."""
        with self._by_prompt(policy, prompts, sampling) as turns:
            yield len(prompts), turns

    def branch(self, policy: Policy, branches: Sequence[Branch], sampling: Sampling) -> Rollouts:
        """The whole completions of each branch, in order. ``sampling.group_size`` does not apply."""
        ends, rests = policy.vocabulary.eos_ids.tolist(), dict[int, Turn]()
        with self._by_prompt(policy, [], sampling) as turns:
            rows = range(0)
            for branch in branches:
                rows = range(rows.stop, rows.stop + branch.count)
                if rest := branch.rest(sampling, ends):
                    turns.ask(branch.context(), rest, rows)
            while turns.busy:
                rests |= turns.advance()
        return branched(policy, branches, sampling, [rests.get(row, Turn([], [])) for row in range(rows.stop)])

    def _by_prompt(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling
    ) -> AbstractContextManager[ByPrompt]:
        return nullcontext(TurnsByPrompt(partial(self, policy), prompts, sampling))

    def close(self) -> None:
        """Release any engine or connection. The sampler may be used again afterwards."""
        return

    @abstractmethod
    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        """Generate ``sampling.group_size`` completions for each prompt.

        Args:
            policy: The policy to sample from.
            prompts: The prompts. A rank may have none.
            sampling: Lengths, temperature and seed.
            signals: The signals that will be wanted. A sampler fills in those that it gets for free.
        """
