"""Attention in which a prompt's keys and values are computed once and serve all its completions.

This plugs into transformers' attention registry. A forward that is given a ``layout`` attends as the layout says.
Any other forward gets ordinary SDPA, so the model still works by itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mmrl.policy.paths.forest import Forest
from mmrl.policy.speedups.recompute import recomputable
from mmrl.policy.speedups.varlen import Sequences, varlen_attention
from mmrl.utils.devices import upload

ATTENTION = "mmrl_shared_prefix"

Queries = Float[Tensor, "token head dim"]
Keys = Float[Tensor, "token kv_head dim"]
# Called with each layer's index, the row's queries, keys and values, and the softmax scale.
Watcher = Callable[[int, Queries, Keys, Keys, float], None]


class Layout(Protocol):
    """Decides which tokens each token attends to."""

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries: ...


def _attention(
    module: nn.Module,
    query: Float[Tensor, "batch head token dim"],
    key: Float[Tensor, "batch kv_head token dim"],
    value: Float[Tensor, "batch kv_head token dim"],
    *args: Any,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Float[Tensor, "batch token head dim"], None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    # Under autocast the rotary embedding leaves queries and keys in float32, and values not.
    q, k, v = (states.to(value.dtype).transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    return layout.attend(module, q, k, v, kwargs["scaling"]).unflatten(0, (len(query), -1)), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


class PackedLayout:
    """One unpadded row, in which each segment attends to its lineage.

    With P prompt tokens and G completions of T, that costs P² + GT(P+T) scores, where a dense mask would cost (P+GT)².

    Args:
        forest: The row's segments.
        device: Where the row is.
        varlen: Whether one variable-length call serves the row. Otherwise each segment has a call of SDPA.
        watcher: Gets each layer's queries, keys and values.
    """

    def __init__(self, forest: Forest, device: torch.device, varlen: bool, watcher: Watcher | None = None) -> None:
        self.kernel = _InOneCall(forest, device) if varlen else _BySegment(forest)
        self.watcher = watcher

    def attend(self, module: Any, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        if self.watcher:
            self.watcher(module.layer_idx, query, key, value, scale)
        return self.kernel(query, key, value, scale)


class _InOneCall:
    """Each segment is a sequence, whose keys are copies of its lineage's. The backward pass recomputes those."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        queries = [forest.lengths[lineage[-1]] for lineage in forest.lineages]
        keys = [sum(forest.lengths[number] for number in lineage) for lineage in forest.lineages]
        self.sequences = Sequences.end_to_end(queries, keys, device)
        self.places = None if keys == queries else upload(forest.key_places(), device)

    def __call__(self, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        if self.places is not None:
            copy = partial(_rows, self.places)
            key, value = (recomputable(copy, states.flatten(1)).view(-1, *states.shape[1:]) for states in (key, value))
        return varlen_attention(query, key, value, self.sequences, True, scale)


def _rows(places: Int[Tensor, "key"], states: Float[Tensor, "token width"]) -> Float[Tensor, "key width"]:
    # This way to index sums its gradient in float32 and in a fixed order, which index_select does not.
    return embedding(places, states)


class _BySegment:
    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.causal = CausalAttention()

    def __call__(self, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        queries, keys, values = (states.split(self.forest.lengths) for states in (query, key, value))
        outputs = []
        for lineage in self.forest.lineages:
            key, value = (_joined([states[number] for number in lineage]) for states in (keys, values))
            outputs.append(self.causal(queries[lineage[-1]], key, value, scale))
        return _joined(outputs)


class CausalAttention:
    """SDPA in which the queries are the last of the keys. The layers share its masks."""

    def __init__(self) -> None:
        self.masks: dict[tuple[int, int], Float[Tensor, "query key"]] = {}

    def __call__(self, query: Queries, key: Keys, value: Keys, scale: float) -> Queries:
        shape = len(query), len(key)
        if len(key) > len(query) and shape not in self.masks:
            self.masks[shape] = query.new_full(shape, -torch.inf).triu(len(key) - len(query) + 1)
        if not query.is_cpu:  # a GPU's kernel that takes a mask has no grouped-query attention
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        query, key, value = (states[None].transpose(1, 2) for states in (query, key, value))
        mask = self.masks.get(shape)
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
        )
        return output.transpose(1, 2).squeeze(0)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else recomputable(lambda *each: torch.cat(each), *pieces)
