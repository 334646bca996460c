"""Faster matrix products for decoding, where a layer meets only a few tokens at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

# Up to this many rows, the CPU's BLAS is as fast with the weight as the first operand, and on some twice as fast.
_WEIGHT_FIRST = 48
# Without AVX-512 it first copies the whole weight, on one thread, which costs more than a product with so few rows.
# A batch of thin slices is read in place, by all threads.
_IN_SLICES = 12 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 0
_SLICE = 16


def _linear(layer: nn.Linear, inputs: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
    rows, weight = inputs.reshape(-1, layer.in_features), layer.weight
    if 0 < len(rows) <= _IN_SLICES and layer.out_features % _SLICE == 0:
        slices = weight.view(-1, _SLICE, layer.in_features)
        outputs = torch.bmm(rows.expand(len(slices), -1, -1), slices.mT).transpose(0, 1)
    elif 1 < len(rows) <= _WEIGHT_FIRST:
        outputs = (weight @ rows.T).T
    else:
        return nn.Linear.forward(layer, inputs)
    outputs = outputs.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


@contextmanager
def few_rows(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this, the model's linear layers are set up for decoding. It is for passes without gradient."""
    with _casting_once(device) if torch.is_autocast_enabled(device.type) else _on_a_cpu(model, device):
        yield


@contextmanager
def _casting_once(device: torch.device) -> Iterator[None]:
    """Lightning's autocast casts each weight for each token. This keeps the casts of those that are trained.

    They take half the room that their gradients will. A frozen weight has no such room, and is cast each time.
    """
    try:
        with torch.autocast(device.type, torch.get_autocast_dtype(device.type), cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def _on_a_cpu(model: nn.Module, device: torch.device) -> Iterator[None]:
    layers: list[Any] = [
        m for m in model.modules() if device.type == "cpu" and type(m) is nn.Linear and m.weight.dtype == torch.float32
    ]
    for layer in layers:
        layer.forward = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
