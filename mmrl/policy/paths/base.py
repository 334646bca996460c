"""What the packed, the padded and the plain path have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Protocol

from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from mmrl.records.insert import Insert, Tail
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts

# transformers 5.27 renamed it.
CACHE_ARGUMENT = "cache" if "cache" in {each.name for each in fields(BaseModelOutputWithPast)} else "past_key_values"


@dataclass
class Group:
    """A prompt with some of its completions, unpadded and on the CPU."""

    prompt: Prompt
    completions: list[Int[Tensor, "token"]]
    inserts: list[tuple[Insert, ...]] = field(default_factory=list)

    @cached_property
    def tails(self) -> list[Tail]:
        """Each completion with its observations spliced in."""
        pairs = zip(self.completions, self.inserts or [()] * len(self.completions), strict=True)
        return [Tail.of(self.prompt, completion, inserts) for completion, inserts in pairs]

    def apart(self) -> list["Group"]:
        """A group for each completion."""
        return [Group(self.prompt, [ids], self.inserts[n : n + 1]) for n, ids in enumerate(self.completions)]


def groups_of(rollouts: Rollouts, members: Mapping[int, Sequence[int]]) -> list[Group]:
    """``members`` has some rows of each prompt, by the prompt's index."""
    ids, lengths = rollouts.completion_ids.cpu(), rollouts.lengths.tolist()
    return [
        Group(
            rollouts.prompts[index], [ids[row, : lengths[row]] for row in rows], [rollouts.inserts[row] for row in rows]
        )
        for index, rows in members.items()
    ]


class Decoder(Protocol):
    """Completions being generated, numbered ``prompt * group_size + completion``."""

    @property
    def logits(self) -> Float[Tensor, "completion vocabulary"]:
        """For the first token of each completion. The caller may overwrite them."""

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        """Keep only these completions, given in order and on the CPU. At first each has a row."""

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], Float[Tensor, "row"] | None]:
        """Add a token to each row. Returns the next logits and any similarity, valid in live rows only."""


class Path(Protocol):
    """A way to run the model."""

    shares_prefix: bool

    def states(
        self, groups: Sequence[Group], similarity: bool
    ) -> tuple[Float[Tensor, "completion_token width"], Float[Tensor, "completion_token"] | None]:
        """The state that predicts each completion token, and optionally each token's visual similarity."""

    def project(self, states: Float[Tensor, "token width"]) -> Float[Tensor, "token vocabulary"]:
        """Logits from states."""

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> Decoder:
        """Prefill each prompt once."""
