"""Sampling that stops at the end of each turn, and goes on after an observation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from mmrl.records.insert import Insert, Tail
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling


@dataclass
class Turn:
    """Sampled ids, up to an EOS token or the limit, with their log-probs and if known their entropies."""

    ids: list[int]
    logp: list[float]
    entropy: list[float] | None = None


@dataclass
class Start:
    """Where an episode goes on from.

    Attributes:
        ids: All that it has sampled.
        inserts: All that it was shown. The last, if there is one, is new and stands after those ids.
        tokens: The most that it may sample now.
    """

    ids: list[int]
    inserts: list[Insert]
    tokens: int


class Turns(Protocol):
    """A batch of episodes, numbered ``prompt * group_size + episode``.

    Attributes:
        context_length: The longest sequence that the engine holds, if it has a limit of its own.
    """

    context_length: int | None

    @property
    def busy(self) -> bool:
        """Whether any turn is under way."""

    def start(self, starts: Mapping[int, Start]) -> None:
        """Begin a turn of each of these episodes. The first call has them all."""

    def advance(self) -> dict[int, Turn]:
        """Sample for a while. Gives the turns that have ended."""

    def end(self, episode: int) -> None:
        """It will have no further turn."""


class ByPrompt(ABC):
    """Each later turn has the whole transcript as its prompt, in ids that are never encoded again."""

    context_length: int | None = None

    def __init__(self, prompts: Sequence[Prompt], sampling: Sampling) -> None:
        self.prompts = prompts
        self.sampling = sampling

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def ask(self, prompt: Prompt, sampling: Sampling, episodes: Sequence[int]) -> None:
        """Begin a group of completions, which ``advance`` gives as the turns of these episodes."""

    @abstractmethod
    def advance(self) -> dict[int, Turn]: ...

    def end(self, episode: int) -> None:
        return

    def start(self, starts: Mapping[int, Start]) -> None:
        size = self.sampling.group_size
        for index in dict.fromkeys(episode // size for episode in starts):
            prompt, group = self.prompts[index], range(index * size, (index + 1) * size)
            if all(episode in starts and not starts[episode].inserts for episode in group):
                self.ask(prompt, self.sampling, group)
                continue
            for episode in filter(starts.__contains__, group):
                start = starts[episode]
                whole = Tail.of(prompt, torch.tensor(start.ids, dtype=torch.long), start.inserts).after(prompt)
                whole.stream = (episode % size, len(start.ids))
                least = min(start.tokens, max(0, self.sampling.min_new_tokens - len(start.ids)))
                own = replace(self.sampling, group_size=1, max_new_tokens=start.tokens, min_new_tokens=least)
                self.ask(whole, own, [episode])


class TurnsByPrompt(ByPrompt):
    """For any sampler."""

    def __init__(
        self, sample: Callable[[Sequence[Prompt], Sampling], Rollouts], prompts: Sequence[Prompt], sampling: Sampling
    ) -> None:
        super().__init__(prompts, sampling)
        self.sample = sample
        self.waiting: list[tuple[Prompt, Sampling, Sequence[int]]] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def ask(self, prompt: Prompt, sampling: Sampling, episodes: Sequence[int]) -> None:
        self.waiting.append((prompt, sampling, episodes))

    def advance(self) -> dict[int, Turn]:
        """All that wait and can share a call. A turn that runs over its own limit is cut there."""
        first = self.waiting[0][1]
        alike = [
            (each.group_size, each.min_new_tokens) == (first.group_size, first.min_new_tokens)
            for _, each, _ in self.waiting
        ]
        taken = [each for each, same in zip(self.waiting, alike, strict=True) if same]
        self.waiting = [each for each, same in zip(self.waiting, alike, strict=True) if not same]
        longest = max(sampling.max_new_tokens for _, sampling, _ in taken)
        found = self.sample([prompt for prompt, _, _ in taken], replace(first, max_new_tokens=longest))
        limits = {episode: sampling.max_new_tokens for _, sampling, episodes in taken for episode in episodes}
        ids, logp, lengths = (each.tolist() for each in (found.completion_ids, found.sampler_logp, found.lengths))
        entropy = found.signals["entropy"].tolist() if "entropy" in found.signals else None
        turns = {}
        for row, (episode, limit) in enumerate(limits.items()):
            end = min(limit, lengths[row])
            turns[episode] = Turn(ids[row][:end], logp[row][:end], entropy and entropy[row][:end])
        return turns
