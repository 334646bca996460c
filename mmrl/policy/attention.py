"""Attention in which a prompt's keys and values are computed once and serve all its answers.

This plugs into transformers' attention registry. A forward that is given a ``layout`` attends as the layout says.
Any other forward gets ordinary SDPA, so the model still works by itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mmrl.policy.remaking import made_from

ATTENTION = "mmrl_shared_prefix"

# Told the layer, the number of a prompt in the row, and that prompt's keys and values.
PromptStore = Callable[[int, int, Tensor, Tensor], None]


class Layout(Protocol):
    """Knows which tokens each token may see."""

    def attend(
        self,
        layer: int,
        query: Float[Tensor, "batch head token dim"],
        key: Float[Tensor, "batch kv_head token dim"],
        value: Float[Tensor, "batch kv_head token dim"],
        scale: float | None,
    ) -> Float[Tensor, "batch token head dim"]: ...


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    layer: Any = module.layer_idx
    # Under autocast the rotary embedding leaves queries and keys in float32, and values not.
    return layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value, kwargs.get("scaling")), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


class PackedLayout:
    """One unpadded row, ``[prompt, answer 1, ..., answer G, next prompt, ...]``.

    An answer sees its prompt and itself. With P prompt tokens and answers of T, that costs P² + GT(P+T) scores,
    where a dense mask would cost (P+GT)².

    Args:
        spans: For each prompt, its length and those of its answers.
        store: Receives each prompt's keys and values, when the row is a prefill.
    """

    def __init__(self, spans: Sequence[tuple[int, list[int]]], store: PromptStore | None = None) -> None:
        self.answer_lengths = [answers for _, answers in spans]
        self.sizes = [size for prompt, answers in spans for size in (prompt, sum(answers))]
        self.store = store

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries, keys, values = (states[0].transpose(0, 1).split(self.sizes) for states in (query, key, value))
        pieces: list[Float[Tensor, "token head dim"]] = []
        for number, lengths in enumerate(self.answer_lengths):
            prompt, answers = 2 * number, 2 * number + 1
            if self.store is not None:
                self.store(layer, number, keys[prompt], values[prompt])
            pieces.append(_causal(queries[prompt][None], keys[prompt][None], values[prompt][None], scale)[0])
            if any(lengths):
                # Padding on the right needs no mask, since no real token looks ahead.
                q = made_from(partial(_padded, lengths), queries[answers])
                k, v = (made_from(partial(_after_prompt, lengths), x[prompt], x[answers]) for x in (keys, values))
                pieces += [row[:length] for row, length in zip(_causal(q, k, v, scale), lengths, strict=True)]
        return made_from(lambda *each: torch.cat(each), *pieces)[None]


def _padded(lengths: list[int], answers: Float[Tensor, "token head dim"]) -> Float[Tensor, "answer longest head dim"]:
    return pad_sequence(list(answers.split(lengths)), batch_first=True)


def _after_prompt(
    lengths: list[int], prompt: Float[Tensor, "prompt kv_head dim"], answers: Float[Tensor, "token kv_head dim"]
) -> Float[Tensor, "answer key kv_head dim"]:
    """Each answer's keys or values, after a copy of the prompt's."""
    return torch.cat([prompt.expand(len(lengths), -1, -1, -1), _padded(lengths, answers)], dim=1)


def _causal(
    query: Float[Tensor, "batch query head dim"],
    key: Float[Tensor, "batch key kv_head dim"],
    value: Float[Tensor, "batch key kv_head dim"],
    scale: float | None,
) -> Float[Tensor, "batch query head dim"]:
    """Causal attention in which the queries are the last of the keys."""
    square = query.shape[1] == key.shape[1]
    if not _fuses_shared_heads(query):
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    return scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=None if square else causal_lower_right(query.shape[1], key.shape[1]),
        is_causal=square,
        scale=scale,
        enable_gqa=key.shape[2] < query.shape[2],
    ).transpose(1, 2)


def _fuses_shared_heads(query: Tensor) -> bool:
    """On a GPU it is flash attention that lets heads share keys, and it has no float32. All scores would be kept."""
    return query.is_cpu or query.dtype != torch.float32


class DecodeLayout:
    """The key-value cache for sampling. Each prompt has one line of it, which all its answers share.

    A line is ``[prompt, padding, token 1 of each answer, token 2 of each answer, ...]``, so that a step reads
    each key once however many answers there are.
    """

    def __init__(self, prompt_lengths: list[int], group_size: int, max_new_tokens: int, device: torch.device) -> None:
        self.group_size = group_size
        self.used = max(prompt_lengths)
        self.capacity = self.used + group_size * max_new_tokens
        self.keys: dict[int, Float[Tensor, "line kv_head capacity dim"]] = {}
        self.values: dict[int, Float[Tensor, "line kv_head capacity dim"]] = {}
        self.prompt_of_line = torch.arange(len(prompt_lengths), device=device)
        column = torch.arange(self.capacity, device=device)
        in_prompt = column < torch.tensor(prompt_lengths, device=device)[:, None, None]
        own = (column - self.used) % group_size == torch.arange(group_size, device=device)[:, None]
        self.visible = in_prompt | (own & (column >= self.used))  # [line, answer, capacity]
        self.line = self.slot = column[:0]
        self.bias: Float[Tensor, "line 1 query capacity"] | None = None

    def store(self, layer: int, prompt: int, key: Float[Tensor, "token kv_head dim"], value: Tensor) -> None:
        """Keep a prompt's keys and values from the prefill."""
        for cache, states in ((self.keys, key), (self.values, value)):
            if layer not in cache:
                cache[layer] = states.new_empty(len(self.visible), states.shape[1], self.capacity, states.shape[2])
                cache[layer][:, :, : self.used] = 0
            cache[layer][prompt, :, : len(states)] = states.transpose(0, 1)

    def advance(self, rows: Int[Tensor, "live"]) -> None:
        """Make room for one more token of these answers, which are numbered ``prompt * group_size + answer``."""
        prompt = rows // self.group_size
        if len(rows) != len(self.slot):
            self._drop_finished_lines(prompt.unique())
        self.line = torch.searchsorted(self.prompt_of_line, prompt)
        self.slot = rows % self.group_size
        self.used += self.group_size

    def _drop_finished_lines(self, live_prompts: Int[Tensor, "prompt"]) -> None:
        if 2 * len(live_prompts) > len(self.prompt_of_line):
            return  # copying the cache would cost more than it saves
        keep = torch.searchsorted(self.prompt_of_line, live_prompts)
        for cache in (self.keys, self.values):
            for layer, old in cache.items():
                cache[layer] = old.new_empty(len(keep), *old.shape[1:])
                cache[layer][:, :, : self.used] = old[keep, :, : self.used]
        self.prompt_of_line, self.visible, self.bias = live_prompts, self.visible[keep], None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        live, heads, _, dim = query.shape
        lines, kv_heads = self.keys[layer].shape[:2]
        repeats = heads // kv_heads
        for cache, states in ((self.keys, key), (self.values, value)):
            cache[layer][:, :, self.used - self.group_size : self.used] = self._in_lines(states, kv_heads)
        if self.bias is None:
            hidden = ~self.visible.repeat_interleave(repeats, dim=1)[:, None]
            self.bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        # All the queries that read one key head become that head's sequence of queries.
        output = scaled_dot_product_attention(
            self._in_lines(query, kv_heads).reshape(lines, kv_heads, -1, dim),
            self.keys[layer][:, :, : self.used],
            self.values[layer][:, :, : self.used],
            attn_mask=self.bias[..., : self.used],
            scale=scale,
        )
        output = output.reshape(lines, kv_heads, self.group_size, -1).transpose(1, 2)
        return (output if self._full else output[self.line, self.slot]).reshape(live, 1, heads, dim)

    @property
    def _full(self) -> bool:
        """Whether every answer of every line is live, so that nothing needs to be scattered or gathered."""
        return len(self.slot) == len(self.prompt_of_line) * self.group_size

    def _in_lines(
        self, states: Float[Tensor, "live head 1 dim"], kv_heads: int
    ) -> Float[Tensor, "line kv_head answer width"]:
        """Each live answer's states in its place, and zeros for the others."""
        if self._full:
            return states.reshape(len(self.prompt_of_line), self.group_size, kv_heads, -1).transpose(1, 2)
        states = states.reshape(len(states), kv_heads, -1)
        grid = states.new_zeros(len(self.prompt_of_line), kv_heads, self.group_size, states.shape[2])
        grid[self.line, :, self.slot] = states
        return grid
