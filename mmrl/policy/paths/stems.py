"""The keys that branches share: each prompt's, and those of the stems that grow from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.paths.attention import CausalAttention, Keys, Queries
from mmrl.policy.paths.kv_cache import Slots
from mmrl.policy.paths.packed import SharedPrefixPath
from mmrl.policy.paths.packing import fill_batches, token_budget
from mmrl.policy.speedups.varlen import Sequences, varlen_attention
from mmrl.records.insert import Tail
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class Stem(NamedTuple):
    """Ids that follow the prompt of this index. A branch reads any number of the first of them."""

    prompt: int
    ids: Sequence[int]


class _Piece(NamedTuple):
    """A prompt or a stem, with its slots and those before it in its sequence."""

    tokens: Prompt | Tail
    slots: range
    before: range


class StemCache:
    """Runs each prompt and each stem once, within the token budget.

    Attributes:
        widths: The slots of each prompt, and of each stem. All the prompts' come first.
        layers: Each layer's keys and values.
        last: The hidden state of each prompt's last token.
    """

    def __init__(self, path: SharedPrefixPath, prompts: Sequence[Prompt], stems: Sequence[Stem]) -> None:
        self.path, self.prompts, self.stems = path, prompts, stems
        self.device: torch.device = path.model.device
        self.widths = max(map(len, prompts)), max(1, *(len(stem.ids) for stem in stems))
        self.layers: list[tuple[Slots, Slots]] = []
        pieces = [
            _Piece(prompt, self._slots(0, number, len(prompt)), range(0)) for number, prompt in enumerate(prompts)
        ]
        for number, (index, ids) in enumerate(stems):
            if ids:
                tail = Tail.of(prompts[index], torch.tensor(ids))
                pieces.append(_Piece(tail, self._slots(1, number, len(ids)), pieces[index].slots))
        batches = fill_batches([len(each.slots) for each in pieces], token_budget(path.budget, prompts, self.device))
        self.last = torch.cat([self._run(pieces[run.start : run.stop]) for run in batches])[: len(prompts)]

    def first_slot(self, level: int, number: Any) -> Any:
        """Of a prompt, at level 0, or of a stem."""
        return level * len(self.prompts) * self.widths[0] + number * self.widths[level]

    def _slots(self, level: int, number: int, length: int) -> range:
        return range(first := self.first_slot(level, number), first + length)

    def _run(self, pieces: Sequence[_Piece]) -> Float[Tensor, "piece dim"]:
        own = [piece.tokens for piece in pieces]
        ids, vision = torch.cat([each.ids for each in own]), torch.cat([each.vision_mask for each in own])
        positions = upload(torch.cat([each.positions for each in own], dim=1), self.device)
        prompts = [each for each in own if isinstance(each, Prompt)]
        hidden = self.path.run_layout(upload(ids, self.device), vision, positions, prompts, _Filling(self, pieces))
        return hidden[upload(torch.tensor([len(each) for each in own]).cumsum(0) - 1, self.device)]


class _Filling:
    """The layout of a row of pieces. Each stores its keys, and then reads them after those before it."""

    def __init__(self, cache: StemCache, pieces: Sequence[_Piece]) -> None:
        def places(ranges: list[range]) -> Tensor:
            return upload(torch.cat([torch.arange(each.start, each.stop) for each in ranges]), cache.device)

        self.cache, self.causal = cache, CausalAttention()
        self.written = places([piece.slots for piece in pieces])
        self.read = places([each for piece in pieces for each in (piece.before, piece.slots)])
        self.queries = [len(piece.slots) for piece in pieces]
        self.keys = [len(piece.before) + len(piece.slots) for piece in pieces]
        self.sequences = Sequences.end_to_end(self.queries, self.keys, cache.device) if cache.path.varlen else None

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        cache = self.cache
        if module.layer_idx == len(cache.layers):
            shape = key.shape[1], cache.first_slot(1, len(cache.stems)), key.shape[2]
            cache.layers.append((key.new_zeros(shape), key.new_zeros(shape)))
        key, value = (
            kept.index_copy_(1, self.written, new.transpose(0, 1)).transpose(0, 1).index_select(0, self.read)
            for kept, new in zip(cache.layers[module.layer_idx], (key, value), strict=True)
        )
        if self.sequences:
            return varlen_attention(query, key, value, self.sequences, True, scale)
        apart = zip(query.split(self.queries), key.split(self.keys), value.split(self.keys), strict=True)
        return torch.cat([self.causal(*each, scale) for each in apart])
