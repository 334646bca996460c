"""What the shared-prefix path and the plain path have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.records.prompt import Prompt


@dataclass
class Group:
    """A prompt with some of its answers, unpadded and on the CPU."""

    prompt: Prompt
    completions: list[Int[Tensor, "token"]]


class Decoder(Protocol):
    """Answers in the making, numbered ``prompt * group_size + answer``.

    Attributes:
        logits: For the first token of each answer. The caller may overwrite them.
    """

    logits: Float[Tensor, "answer vocabulary"]

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        """Go on with these answers alone, which are in order and on the CPU. At first there is a row for each."""

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], Float[Tensor, "row"] | None]:
        """Add a token to each row. Gives the next logits and any similarity, which mean nothing in rows not live."""


class Path(Protocol):
    """A way to run the model."""

    shares_prefix: bool

    def states(
        self, groups: Sequence[Group], similarity: bool
    ) -> tuple[Float[Tensor, "answer_token width"], Float[Tensor, "answer_token"] | None]:
        """The state that predicts each answer token, and if asked for, each token's visual similarity."""

    def project(self, states: Float[Tensor, "token width"]) -> Float[Tensor, "token vocabulary"]:
        """Logits from states."""

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> Decoder:
        """Run each prompt once, ready to decode its answers."""
