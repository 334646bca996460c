"""The experts that a sampler's mixture of experts chose."""

from dataclasses import dataclass, field

from jaxtyping import Int, Integer
from torch import Tensor

Choices = Integer[Tensor, "token layer choice"]


@dataclass
class Routes:
    """The choices for one prompt and its completions, on the CPU. Layers without a router are left out.

    They are large, so they stay with the prompt, and like its pixels go only to a rank that runs it.

    Attributes:
        prompt: Those of the prompt's tokens.
        completions: By a completion's ids, those of all its tokens but the last, which predicts nothing.
    """

    prompt: Choices
    completions: dict[tuple[int, ...], Choices] = field(default_factory=dict)

    def of(self, completion: Int[Tensor, "token"]) -> Choices | None:
        """None for a completion that was not sampled."""
        return self.completions.get(tuple(completion.tolist()))
