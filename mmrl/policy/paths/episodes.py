"""Decoding on the packed path that stops for observations, and keeps its KV cache meanwhile."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.paths.attention import CausalAttention, Keys, Queries
from mmrl.policy.paths.decoding import PackedDecoder
from mmrl.policy.paths.kv_cache import KVCache, LayerCache
from mmrl.policy.paths.packed import SharedPrefixPath
from mmrl.policy.paths.packing import fill_batches, token_budget
from mmrl.policy.speedups.varlen import Sequences, varlen_attention
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class EpisodeCache(KVCache):
    """Each completion has a length of its own, and the slots grow as observations come."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fed = self.fed.new_zeros(len(self.lengths) * self.group_size)

    def _blank(self, like: Keys, shape: tuple[int, ...]) -> Tensor:
        return like.new_zeros(shape)  # a short row reads as many slots as the longest

    def advance(self, live: Bool[Tensor, "row"]) -> list[LayerCache]:
        """A row that is not live writes to its next slot, which its next token overwrites."""
        before = self.fed[self.completions]
        self.fed[self.completions] = before + live
        return self._layouts(before, before + live, live)

    def grow(self, slots: int) -> None:
        """Give each completion this many slots. The cache moves, so call ``keep`` afterwards."""
        for number, (prompt_keys, prompt_values, *own) in enumerate(self.layers):
            keys, values = (
                pad(each.unflatten(1, (len(self.fed), -1)), (0, 0, 0, slots - self.max_new_tokens)).flatten(1, 2)
                for each in own
            )
            self.layers[number] = prompt_keys, prompt_values, keys, values
        self.max_new_tokens = slots


class _Appending:
    """The layout of a row of new tokens for several completions. Each attends to its prompt and its own past."""

    def __init__(self, cache: EpisodeCache, completions: list[int], fed: list[int], counts: list[int]) -> None:
        self.cache, self.counts, self.causal = cache, counts, CausalAttention()
        self.ranges, slots = [], []
        for completion, before, count in zip(completions, fed, counts, strict=True):
            prompt, start = completion // cache.group_size, completion * cache.max_new_tokens
            first = prompt * max(cache.lengths)
            self.ranges.append((slice(first, first + cache.lengths[prompt]), slice(start, start + before + count)))
            slots.append(start + before + torch.arange(count))
        self.slots = upload(torch.cat(slots), cache.device)
        self.keys = [sum(each.stop - each.start for each in pair) for pair in self.ranges]
        self.sequences = Sequences.end_to_end(counts, self.keys, cache.device) if cache.varlen else None

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        prompt_keys, prompt_values, keys, values = self.cache.layers[module.layer_idx]
        seen = []
        for shared, own, new in ((prompt_keys, keys, key), (prompt_values, values, value)):
            own.index_copy_(1, self.slots, new.transpose(0, 1))
            pieces = [piece for first, second in self.ranges for piece in (shared[:, first], own[:, second])]
            seen.append(torch.cat([piece.transpose(0, 1) for piece in pieces]))
        if self.sequences:
            return varlen_attention(query, seen[0], seen[1], self.sequences, True, scale)
        apart = zip(query.split(self.counts), seen[0].split(self.keys), seen[1].split(self.keys), strict=True)
        return torch.cat([self.causal(*each, scale) for each in apart])


class EpisodeDecoder(PackedDecoder):
    """A decoder that can also ``read`` text and media into some of its completions."""

    _cache_class = EpisodeCache
    cache: EpisodeCache
    path: SharedPrefixPath

    def __init__(
        self, path: SharedPrefixPath, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, compiled: bool
    ) -> None:
        super().__init__(path, prompts, group_size, max_new_tokens, False, compiled)
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        # A completion's next position is this plus the tokens that it was fed, of which an image has more.
        self.offsets = self.first_position.repeat_interleave(group_size)
        self.inserted = [0] * len(self.offsets)

    def _positions(self) -> Int[Tensor, "row"]:
        return (self.offsets + self.cache.fed)[self.cache.completions]

    def make_room(self, contexts: Mapping[int, Prompt]) -> bool:
        """Before ``read``. Returns whether the cache has moved."""
        for completion, context in contexts.items():
            self.inserted[completion] += len(context)
        if moved := self.max_new_tokens + max(self.inserted) > self.cache.max_new_tokens:
            self.cache.grow(self.max_new_tokens + max(self.inserted) * 5 // 4)
        return moved

    def read(self, contexts: Mapping[int, Prompt]) -> Float[Tensor, "completion vocabulary"]:
        """Feed each of these completions its context, whose positions count from 0. Gives the next logits."""
        items, device = list(contexts.items()), self.cache.device
        budget = token_budget(self.path.budget, self.prompts, device)
        fed, offsets = self.cache.fed.tolist(), self.offsets.tolist()
        batches = fill_batches([len(context) for _, context in items], budget)
        return self.head(torch.cat([self._read(dict(items[run.start : run.stop]), fed, offsets) for run in batches]))

    def _read(self, contexts: dict[int, Prompt], fed: list[int], offsets: list[int]) -> Float[Tensor, "completion dim"]:
        device, rows, own = self.cache.device, list(contexts), list(contexts.values())
        ids, vision = torch.cat([each.ids for each in own]), torch.cat([each.vision_mask for each in own])
        positions = torch.cat([each.positions + offsets[row] + fed[row] for row, each in contexts.items()], dim=1)
        counts = [len(each) for each in own]
        layout = _Appending(self.cache, rows, [fed[row] for row in rows], counts)
        hidden = self.path.run_layout(upload(ids, device), vision, upload(positions, device), own, layout)
        changes = [rows, counts, [each.next_position - len(each) for each in own]]
        index, lengths, shifts = upload(torch.tensor(changes), device)
        self.cache.fed[index] += lengths
        self.offsets[index] += shifts
        return hidden[lengths.cumsum(0) - 1]
