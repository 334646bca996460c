"""Compares variable-length attention with plain attention, on random states of a model's shapes."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mmrl.policy.paths.attention import Keys, PackedLayout, Queries
from mmrl.policy.paths.forest import Forest, Segment
from mmrl.policy.paths.kv_cache import KVCache
from mmrl.policy.speedups.varlen import Sequences, varlen_attention

# The relative error that rounding explains.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_PROMPTS, _WINDOWS = [150, 7], [64, 16, 40]
_SEGMENTS = [Segment(150), Segment(3, 0), Segment(70, 0), Segment(7), Segment(1, 3), Segment(9, 3)]


@torch.inference_mode(False)
@torch.enable_grad()
def attention_error(config: Any, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of outputs and gradients, in a packed row, the vision encoder and a decode step."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    language = (text.num_attention_heads, text.num_key_value_heads, dim)
    with torch.autocast(device.type, enabled=False):
        errors = [*_packed_errors(language, device, dtype), _decode_error(language, device, dtype)]
        if heads := getattr(vision, "num_heads", None):  # an encoder of tiles makes no varlen call
            width = getattr(vision, "embed_dim", None) or vision.hidden_size  # type: ignore[union-attr]
            errors += _window_errors((heads, heads, width // heads), device, dtype)
        return float(torch.stack(errors).max())


def _states(tokens: int, shape: tuple[int, int, int], dtype: torch.dtype) -> list[Tensor]:
    """Queries, keys and values on the CPU, from their own RNG."""
    heads, kv_heads, dim = shape
    stream = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, count, dim, generator=stream).to(dtype) for count in (heads, kv_heads, kv_heads)]


def _plain(visible: Bool[Tensor, "query key"], query: Queries, key: Keys, value: Keys) -> Queries:
    key, value = (states.float().repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * query.shape[2] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(dim=2), value)


def _error(found: Tensor, expected: Tensor) -> Tensor:
    return (found.detach().cpu().float() - expected.detach().float()).norm() / expected.detach().float().norm()


def _errors(
    fast: Callable[..., Tensor], visible: Tensor, states: list[Tensor], device: torch.device
) -> Iterator[Tensor]:
    results = []
    for attend, place in ((fast, device), (partial(_plain, visible), torch.device("cpu"))):
        inputs = [each.to(place, copy=True).requires_grad_() for each in states]
        output = attend(*inputs)
        results.append([output, *torch.autograd.grad(output.float().square().sum(), inputs)])
    return map(_error, *results)


def _packed_errors(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    own = torch.tensor([number for number, segment in enumerate(_SEGMENTS) for _ in range(segment.length)])
    parent = torch.tensor([-1 if segment.parent is None else segment.parent for segment in _SEGMENTS])[own]
    visible = (own[:, None] == own).tril() | (parent[:, None] == own)
    fast = partial(
        PackedLayout(Forest(_SEGMENTS), device, varlen=True).attend, SimpleNamespace(), scale=shape[2] ** -0.5
    )
    return _errors(fast, visible, _states(len(own), shape, dtype), device)


def _window_errors(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> Iterator[Tensor]:
    window = torch.arange(len(_WINDOWS)).repeat_interleave(torch.tensor(_WINDOWS))
    fast = partial(
        varlen_attention, sequences=Sequences.end_to_end(_WINDOWS, _WINDOWS, device), causal=False, scale=None
    )
    return _errors(fast, window[:, None] == window, _states(len(window), shape, dtype), device)


def _decode_error(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Three decode steps, with three of two prompts' four completions."""
    completions, steps, start, scale = torch.tensor([0, 1, 3]), 3, sum(_PROMPTS), shape[2] ** -0.5
    states = _states(start + steps * len(completions), shape, dtype)
    cache = KVCache(_PROMPTS, 2, steps, device, varlen=True)
    query, key, value = (each.to(device) for each in states)
    cache.storing(range(2))(0, query[:start], key[:start], value[:start], scale)
    cache.keep(completions)
    outputs = []
    for step in zip(*(each[start:].split(len(completions)) for each in (query, key, value)), strict=True):
        (layer,) = cache.advance(torch.ones(len(completions), dtype=torch.bool, device=device))
        outputs.append(layer.attend(None, step[0], step[1], step[2], scale))
    completion, prompt = completions.repeat(steps), torch.arange(2).repeat_interleave(torch.tensor(_PROMPTS))
    visible = torch.cat([completion[:, None] // 2 == prompt, (completion[:, None] == completion).tril()], dim=1)
    return _error(torch.cat(outputs), _plain(visible, states[0][start:], *states[1:]))
