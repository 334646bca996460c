"""A row of tokens as a forest: a token sees the segments above its own, and its own segment up to itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from jaxtyping import Int
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    """A run of tokens. A prompt has no parent, and is the parent of each of its completions."""

    length: int
    parent: int | None = None


class Forest:
    """Segments that lie end to end, each after its parent.

    Attributes:
        lengths: Of each segment.
        starts: Where each begins in the row, and last the row's length.
        lineages: For each segment that has tokens, its ancestors from the root down, and then itself.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.lengths = [segment.length for segment in segments]
        self.starts = [0, *accumulate(self.lengths)]
        lineages: list[list[int]] = []
        for number, segment in enumerate(segments):
            lineages.append([*([] if segment.parent is None else lineages[segment.parent]), number])
        self.lineages = [lineage for lineage in lineages if self.lengths[lineage[-1]]]

    def key_places(self) -> Int[Tensor, "key"]:
        """The places in the row of every lineage's tokens, one lineage after another."""
        starts = self.starts
        return torch.cat([torch.arange(starts[n], starts[n + 1]) for lineage in self.lineages for n in lineage])
