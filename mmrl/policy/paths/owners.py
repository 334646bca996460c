"""Whose media each vision token of a pass shows, and which media each completion token has seen."""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.similarity import SimilarityMeter
from mmrl.records.insert import Tail
from mmrl.records.prompt import Prompt


class Owners:
    """The prompts and observations of a pass, in the order of its tokens. All is on the CPU.

    Attributes:
        contexts: Those prompts and observations.
        parents: For each, the index of the one before it in its sequence. A prompt has none.
    """

    def __init__(self) -> None:
        self.contexts: list[Prompt] = []
        self.parents: list[int | None] = []
        self._vision: list[Int[Tensor, "token"]] = []
        self._completion: list[Int[Tensor, "token"]] = []

    def add(self, prompt: Prompt, tails: Sequence[Tail]) -> None:
        """The next tokens are this prompt's, and then those of each tail."""
        root = len(self.contexts)
        self.contexts.append(prompt)
        self.parents.append(None)
        self._vision.append(torch.where(prompt.vision_mask, root, -1))
        self._completion.append(torch.full((len(prompt),), -1))
        for tail in tails:
            own = torch.zeros_like(tail.vision_mask).index_fill_(0, tail.places, True)
            latest, read, parent = torch.full((len(tail),), root), (~own).cumsum(0), root
            for context in tail.contexts:
                latest[read > 0] = len(self.contexts)
                read -= len(context)
                self.parents.append(parent)
                parent = len(self.contexts)
                self.contexts.append(context)
            self._vision.append(latest.where(tail.vision_mask, -1))
            self._completion.append(latest.where(own, -1))

    def skip(self, tokens: int) -> None:
        """The next tokens are padding."""
        self._vision.append(torch.full((tokens,), -1))
        self._completion.append(torch.full((tokens,), -1))

    @property
    def vision_of(self) -> Int[Tensor, "token"]:
        """For a vision token the index of its context, and -1 elsewhere."""
        return torch.cat(self._vision)

    @property
    def completion_of(self) -> Int[Tensor, "token"]:
        """For a completion's token the index of the last context before it, and -1 elsewhere."""
        return torch.cat(self._completion)

    def meter(self, device: torch.device) -> SimilarityMeter:
        """One that is ready for the pass."""
        meter = SimilarityMeter(len(self.contexts))
        meter.start(self.vision_of, self.completion_of, device, self.parents)
        return meter
