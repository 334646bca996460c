"""Decoding on the packed path in which each row reads its prompt, the first part of a stem, and its own tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.paths.attention import Keys, Layout, Queries
from mmrl.policy.paths.decoding import LayerSteps
from mmrl.policy.paths.kv_cache import LayerCache, Slots
from mmrl.policy.paths.stems import StemCache
from mmrl.policy.speedups.split_keys import KeyRanges, Split
from mmrl.utils.devices import upload

# The kernel reads keys once for 128 queries, which is about this many rows. Longer runs would only pad its grid.
_ROWS_OF_A_RUN = 16


class BranchDecoder(LayerSteps):
    """A ``Decoder`` for branches, in the order of their stems. Call ``keep`` before ``feed``.

    Args:
        shared: The prompts and the stems, which several decoders may read in turn.
        stems: Each branch's stem.
        cuts: How many of that stem's tokens it reads.
        tokens: The most that a branch is fed.
        compiled: Whether to compile the decoder layers, which takes variable-length attention.
    """

    def __init__(
        self, shared: StemCache, stems: Sequence[int], cuts: Sequence[int], tokens: int, compiled: bool
    ) -> None:
        super().__init__(shared.path, shared.prompts, compiled and shared.path.varlen)
        self.shared, self.device = shared, shared.device
        self.width = tokens + 1  # a row that has ended writes to its next slot
        prompts = torch.tensor([shared.stems[stem].prompt for stem in stems])
        # For the prompts and then for the stems, on the CPU: which of them each branch reads, and how many of its keys.
        self.sources = torch.stack([prompts, torch.tensor(stems)])
        self.counts = torch.stack([torch.tensor([len(each) for each in shared.prompts])[prompts], torch.tensor(cuts)])
        after = torch.tensor([each.next_position for each in shared.prompts])[prompts] + self.counts[1]
        self.prompts, self.first_position = upload(torch.stack([prompts, after]), self.device)
        self.fed = torch.zeros_like(self.prompts)
        self.own = [
            tuple(each.new_zeros(len(each), len(stems) * self.width, each.shape[2]) for each in layer)
            for layer in shared.layers
        ]

    @property
    def logits(self) -> Float[Tensor, "branch vocabulary"]:
        """For the token after each branch's prompt."""
        used, places = self.sources[0].unique(return_inverse=True)
        return self.head(self.shared.last[upload(used, self.device)])[upload(places, self.device)]

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        self.rows = upload(completions, self.device)
        sources, counts = self.sources[:, completions], self.counts[:, completions]
        if self.path.varlen:
            self.split = _joined(*(self._split(level, sources[level], counts[level]) for level in range(2)))
            self.ranges = KeyRanges(completions * self.width, torch.ones_like(completions), self.width, self.device)
        else:
            self.grids = [_Grid.of(*each, self.device) for each in zip(sources, counts, strict=True)]

    def _split(self, level: int, sources: Int[Tensor, "row"], counts: Int[Tensor, "row"]) -> Split:
        """Neighbouring rows that read the same keys make one range."""
        alike = torch.stack([sources, counts]).unique_consecutive(dim=1, return_counts=True)[1]
        firsts = (_places(alike) % _ROWS_OF_A_RUN == 0).nonzero()[:, 0]
        rows = firsts.diff(append=torch.tensor([len(sources)]))
        ranges = KeyRanges(self.shared.first_slot(level, sources[firsts]), rows, self.shared.widths[level], self.device)
        return ranges.split(upload(counts[firsts], self.device))

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], None]:
        before = self.fed[self.rows]
        self.fed[self.rows] = fed = before + live
        slots = self.rows * self.width + before
        layouts: list[Layout]
        if self.path.varlen:  # the layout of any other step, so that nothing is compiled again
            reading = self.split, self.ranges.split(fed * live)
            pairs = zip(self.shared.layers, self.own, strict=True)
            layouts = [LayerCache(*shared, keys, values, slots, reading) for shared, (keys, values) in pairs]
        else:
            step = _Step(self, slots, fed)
            layouts = [_ByProducts(step, number) for number in range(len(self.own))]
        states = self.run_layers(tokens, self.first_position[self.rows] + before, layouts)
        return self.head(states[-1][:, 0]), None

    @cached_property
    def by_source(self) -> list[list[list[Float[Tensor, "source kv_head key dim"]]]]:
        """For matrix products: by layer, the keys and the values of this decoder's prompts, and of its stems."""

        def arranged(states: Slots, level: int) -> Tensor:
            first, last = (self.shared.first_slot(level, int(self.sources[level, row])) for row in (0, -1))
            width = self.shared.widths[level]
            return states[:, first : last + width].unflatten(1, (-1, width)).transpose(0, 1).contiguous()

        return [[[arranged(each, level) for level in range(2)] for each in layer] for layer in self.shared.layers]


def _places(sizes: Int[Tensor, "run"]) -> Int[Tensor, "row"]:
    """Each row's place within its run."""
    return torch.arange(int(sizes.sum())) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)


def _joined(one: Split, other: Split) -> Split:
    """The pieces of both, which are in one cache and have the same rows."""
    return Split(
        torch.cat([one.row_starts[:-1], other.row_starts + one.row_starts[-1]]),
        torch.cat([one.key_starts[:-1], other.key_starts]),
        torch.cat([one.key_counts, other.key_counts]),
        torch.cat([one.has_keys, other.has_keys]),
        max(one.most_rows, other.most_rows),
        max(one.most_keys, other.most_keys),
    )


class _Grid(NamedTuple):
    """Rows laid out by the prompt or the stem that they read, so that one product serves all of each one's."""

    sources: range
    source: Int[Tensor, "row"]
    place: Int[Tensor, "row"]
    places: int
    unread: Bool[Tensor, "row key"]

    @classmethod
    def of(cls, sources: Int[Tensor, "row"], counts: Int[Tensor, "row"], device: torch.device) -> "_Grid":
        span, sizes = range(int(sources[0]), int(sources[-1]) + 1), sources.unique_consecutive(return_counts=True)[1]
        source, place = upload(torch.stack([sources - span.start, _places(sizes)]), device)
        unread = torch.arange(max(1, int(counts.max()))) >= counts[:, None]
        return cls(span, source, place, int(sizes.max()), upload(unread, device))

    def times(
        self, rows: Float[Tensor, "row kv_head repeat inner"], matrices: Float[Tensor, "source kv_head inner outer"]
    ) -> Float[Tensor, "row kv_head repeat outer"]:
        grid = rows.new_zeros(len(self.sources), rows.shape[1], self.places, *rows.shape[2:])
        grid[self.source, :, self.place] = rows
        return (grid.flatten(2, 3) @ matrices).unflatten(2, (self.places, -1))[self.source, :, self.place]


class _Step:
    """What the layers of a step share, without variable-length attention."""

    def __init__(self, decoder: BranchDecoder, slots: Int[Tensor, "row"], fed: Int[Tensor, "row"]) -> None:
        self.decoder, self.slots = decoder, slots
        self.used = max(1, int(fed.max())) if fed.is_cpu else decoder.width
        unwritten = torch.arange(self.used, device=fed.device) >= fed[:, None]
        self.unread = torch.cat([*(grid.unread for grid in decoder.grids), unwritten], dim=1)[:, None, None]
        # Which of ``by_source`` the rows still read, and how far.
        firsts = decoder.sources[:, 0].tolist()
        self.parts = [
            (slice(grid.sources.start - first, grid.sources.stop - first), slice(None), slice(grid.unread.shape[1]))
            for grid, first in zip(decoder.grids, firsts, strict=True)
        ]


class _ByProducts(NamedTuple):
    step: _Step
    layer: int

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        step, decoder, own = self.step, self.step.decoder, []
        for kept, new in zip(decoder.own[self.layer], (key, value), strict=True):
            kept[:, step.slots] = new.transpose(0, 1)
            own.append(kept.unflatten(1, (-1, decoder.width)).transpose(0, 1)[:, :, : step.used][decoder.rows])
        keys, values = (
            [states[part] for states, part in zip(each, step.parts, strict=True)]
            for each in decoder.by_source[self.layer]
        )
        query = (query * scale).unflatten(1, (key.shape[1], -1))
        scores = [
            *(grid.times(query, each.mT) for grid, each in zip(decoder.grids, keys, strict=True)),
            query @ own[0].mT,
        ]
        weights = torch.cat(scores, dim=3).masked_fill_(step.unread, -torch.inf).softmax(dim=3).to(value.dtype)
        *shared, last = weights.split([each.shape[3] for each in scores], dim=3)
        outputs = (grid.times(*each) for grid, *each in zip(decoder.grids, shared, values, strict=True))
        return sum(outputs, last @ own[1]).flatten(1, 2)
