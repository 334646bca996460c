"""Episodes on a vLLM engine. Each turn is a request of its own, and its past comes from the prefix cache."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.turns import ByPrompt, Turn

Completions = list[tuple[list[int], list[float]]]


class Queue(Protocol):
    """An engine that takes a request while it works on others."""

    def submit(self, prompt: Prompt, sampling: Sampling) -> Hashable: ...

    def finished(self) -> dict[Hashable, Completions]:
        """Work or wait for a short while."""


class QueuedTurns(ByPrompt):
    """A turn is submitted as soon as its observation is there."""

    def __init__(self, queue: Queue, prompts: Sequence[Prompt], sampling: Sampling) -> None:
        super().__init__(prompts, sampling)
        self.queue = queue
        self.submitted: dict[Hashable, Sequence[int]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.submitted)

    def ask(self, prompt: Prompt, sampling: Sampling, episodes: Sequence[int]) -> None:
        self.submitted[self.queue.submit(prompt, sampling)] = episodes

    def advance(self) -> dict[int, Turn]:
        return {
            episode: Turn(*completion)
            for name, completions in self.queue.finished().items()
            for episode, completion in zip(self.submitted.pop(name), completions, strict=True)
        }
