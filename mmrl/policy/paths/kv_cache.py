"""The KV cache for sampling. A prompt is stored once, and each completion has its own slots."""

from __future__ import annotations  # or the shapes of inner functions would be built at each call

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.paths.attention import Keys, Queries, Watcher
from mmrl.policy.speedups.split_keys import KeyRanges, Split, attend_in_splits
from mmrl.utils.devices import is_accelerator, upload

Slots = Float[Tensor, "kv_head slot dim"]


class KVCache:
    """Its tensors keep their shapes and addresses from step to step, until ``keep`` is called.

    Completions are numbered ``prompt * group_size + completion``, and the rows of a step are some of them, in order.

    Args:
        lengths: Of the prompts.
        group_size: Completions per prompt.
        max_new_tokens: Slots for each completion.
        device: Where the model is.
        varlen: Whether to read it by variable-length attention. Otherwise matrix products do.
    """

    def __init__(
        self, lengths: Sequence[int], group_size: int, max_new_tokens: int, device: torch.device, varlen: bool
    ) -> None:
        self.lengths = list(lengths)
        self.group_size = group_size
        self.max_new_tokens = max_new_tokens
        self.device = device
        self.varlen = varlen
        self.layers: list[tuple[Slots, Slots, Slots, Slots]] = []
        self.prompt_lengths = upload(torch.tensor(lengths), device)
        self.fed = torch.zeros(1, dtype=torch.long, device=device)
        self.keep(torch.arange(len(lengths) * group_size))

    def storing(self, prompts: range) -> Watcher:
        """A watcher that stores the keys and values of these prompts' prefill."""
        width = max(self.lengths)
        slots = upload(torch.cat([torch.arange(self.lengths[n]) + n * width for n in prompts]), self.device)

        def store(layer: int, query: Queries, key: Keys, value: Keys, scale: float) -> None:
            if layer == len(self.layers):
                self._add_layer(key)
            for kept, states in zip(self.layers[layer], (key, value), strict=False):
                kept.index_copy_(1, slots, states.transpose(0, 1))

        return store

    def _add_layer(self, like: Keys) -> None:
        heads, dim = like.shape[1:]
        prompts = (heads, len(self.lengths) * max(self.lengths), dim)
        completions = (heads, len(self.lengths) * self.group_size * self.max_new_tokens, dim)
        keys, values = self._blank(like, completions), self._blank(like, completions)
        self.layers.append((like.new_zeros(prompts), like.new_zeros(prompts), keys, values))

    def _blank(self, like: Keys, shape: tuple[int, ...]) -> Tensor:
        """Slots that are read before they are written get no weight, but must not hold NaN."""
        return like.new_zeros(shape) if is_accelerator(self.device) and not self.varlen else like.new_empty(shape)

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        """From now on, decode only these completions, given on the CPU. The cache is not moved."""
        self.completions = upload(completions, self.device)
        self.prompts = self.completions // self.group_size
        if self.varlen:
            prompts, width = len(self.lengths), max(self.lengths)
            rows = (completions // self.group_size).bincount(minlength=prompts)
            self.shared = KeyRanges(torch.arange(prompts) * width, rows, width, self.device)
            self.own = KeyRanges(
                completions * self.max_new_tokens, torch.ones_like(completions), self.max_new_tokens, self.device
            )

    def fork(self, sources: Int[Tensor, "fork"], targets: Int[Tensor, "fork"]) -> None:
        """Give some completions the past of others, of the same prompts."""
        for *_, keys, values in self.layers:
            for slots in (keys, values):
                rows = slots.unflatten(1, (-1, self.max_new_tokens))
                rows[:, targets] = rows[:, sources]

    def advance(self, live: Bool[Tensor, "row"]) -> list[LayerCache]:
        """Make room for one more token in each row, and give each layer its layout. Rows not live get garbage."""
        self.fed += 1
        return self._layouts(self.fed - 1, self.fed, live)

    def _layouts(
        self, at: Int[Tensor, "#row"], fed: Int[Tensor, "#row"], live: Bool[Tensor, "row"]
    ) -> list[LayerCache]:
        slots = self.completions * self.max_new_tokens + at
        reading: tuple[Split, Split] | _Grid
        if self.varlen:
            wanted = torch.zeros_like(self.prompt_lengths).index_add(0, self.prompts, live.long()) > 0
            reading = self.shared.split(self.prompt_lengths * wanted), self.own.split(fed * live)
        else:
            reading = _Grid(self.completions, self.prompt_lengths, fed, self.group_size)
        return [LayerCache(*layer, slots, reading) for layer in self.layers]


class _Grid(NamedTuple):
    completions: Int[Tensor, "row"]
    prompt_lengths: Int[Tensor, "prompt"]
    fed: Int[Tensor, "#row"]
    group_size: int


class LayerCache(NamedTuple):
    """One layer's layout for one step. It does not know which layer, so that all share their compiled code."""

    prompt_keys: Slots
    prompt_values: Slots
    keys: Slots
    values: Slots
    slots: Int[Tensor, "row"]
    reading: tuple[Split, Split] | _Grid

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        self.keys[:, self.slots] = key.transpose(0, 1)
        self.values[:, self.slots] = value.transpose(0, 1)
        grouped = query.unflatten(1, (key.shape[1], -1))
        shared, own = (self.prompt_keys, self.prompt_values), (self.keys, self.values)
        if isinstance(self.reading, _Grid):
            attend: Callable[..., Tensor] = _as_an_operator if torch.compiler.is_compiling() else _by_products
            return attend(grouped, *shared, *own, *self.reading, scale).flatten(1, 2)
        return attend_in_splits(grouped, [(*shared, self.reading[0]), (*own, self.reading[1])], scale).flatten(1, 2)


def _by_products(
    query: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    keys: Tensor,
    values: Tensor,
    completions: Tensor,
    prompt_lengths: Tensor,
    fed: Tensor,
    group_size: int,
    scale: float,
) -> Tensor:
    """From queries ``[row, kv_head, repeat, dim]`` to outputs of that shape."""
    rows, heads, repeats, dim = query.shape
    prompts, total = len(prompt_lengths), len(prompt_lengths) * group_size
    used = int(fed.max()) if query.is_cpu else None

    def by_prompt(states: Float[Tensor, "kv_head row repeat width"]) -> Float[Tensor, "kv_head prompt query width"]:
        if rows < total:
            states = states.new_zeros(heads, total, *states.shape[2:]).index_copy_(1, completions, states)
        return states.reshape(heads, prompts, group_size * repeats, -1)

    def by_row(states: Tensor) -> Tensor:
        return states[:, completions] if rows < total else states

    def unwritten(scores: Tensor, lengths: Tensor) -> Bool[Tensor, "*row key"]:
        return torch.arange(scores.shape[-1], device=scores.device) >= lengths

    query = (query * scale).transpose(0, 1).contiguous()
    prompt_keys, prompt_values = (states.view(heads, prompts, -1, dim) for states in (prompt_keys, prompt_values))
    keys, values = (by_row(states.view(heads, total, -1, dim)[:, :, :used]) for states in (keys, values))
    shared, own = by_prompt(query) @ prompt_keys.mT, query @ keys.mT
    if prompts > 1:
        shared.masked_fill_(unwritten(shared, prompt_lengths[:, None, None]), -torch.inf)
    if used is None or len(fed) > 1:
        own.masked_fill_(unwritten(own, fed[:, None, None]), -torch.inf)
    weights = torch.cat([by_row(shared.view(heads, total, repeats, -1)), own], dim=3).softmax(dim=3).to(values.dtype)
    shared, own = weights.split([shared.shape[3], own.shape[3]], dim=3)
    output = by_row((by_prompt(shared) @ prompt_values).view(heads, total, repeats, dim)) + own @ values
    return output.transpose(0, 1).contiguous()


# For the compiler, since on a CPU the shapes within it depend on how many tokens have been fed. Eager code does
# without, as the call costs about as much as the work.
_as_an_operator = torch.library.custom_op("mmrl::decode_attention_by_products", _by_products, mutates_args=())


@_as_an_operator.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
