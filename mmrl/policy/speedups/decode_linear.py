"""Faster linear layers for decoding, where a layer gets only a few tokens at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mmrl.utils.devices import free_memory, is_accelerator

# Up to this many rows, the CPU's BLAS is as fast with the weight as the first operand, and on some twice as fast.
_WEIGHT_FIRST = 48
# MKL first copies the whole weight, which costs more than a product with so few rows. A batch of thin slices is read in
# place, by all threads.
_HAS_MKL = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_IN_SLICES = 12 if _HAS_MKL else 0
_SLICE = 16
# Faster still is to keep MKL's copy, which serves one number of rows. Making it costs what it saves in so many calls.
_CALLS_BEFORE_PACKING = 8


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


class _Packing:
    """The forward of a trained layer, whose packed weight takes the room that its gradient will."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias
        self.rows = self.calls = 0
        self.packed: Tensor | None = None

    def __call__(self, inputs: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        rows = inputs.numel() // inputs.shape[-1]
        if rows != self.rows:
            self.rows, self.calls, self.packed = rows, 0, None
        if self.packed is None:
            self.calls += 1
            if self.calls <= _CALLS_BEFORE_PACKING or not 1 < rows <= _WEIGHT_FIRST:
                return _linear(self.layer, inputs)
            self.packed = torch.ops.mkl._mkl_reorder_linear_weight(self.weight, rows)
        return torch.ops.mkl._mkl_linear.default(inputs, self.packed, self.weight, self.bias, rows)


@contextmanager
def patched_linears(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Patch the model's linear layers for decoding, without gradients."""
    with _casting_once(model, device) if torch.is_autocast_enabled(device.type) else _on_a_cpu(model, device):
        yield


@contextmanager
def _casting_once(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Autocast would cast each weight for each token. This puts cast copies in their place.

    A trained weight's copy takes half the room that its gradient will. Frozen ones are copied if there is room.
    """
    dtype = torch.get_autocast_dtype(device.type)
    weights = [
        (layer, name, weight)
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.dtype != dtype and not isinstance(weight, DTensor)
    ]
    if 3 * sum(weight.numel() for *_, weight in weights) * dtype.itemsize > (free_memory(device) or 0):
        weights = [each for each in weights if each[2].requires_grad]
    try:
        for layer, name, weight in weights:
            setattr(layer, name, nn.Parameter(weight.to(dtype), requires_grad=False))
        yield
    finally:
        for layer, name, weight in weights:
            setattr(layer, name, weight)


@contextmanager
def _on_a_cpu(model: nn.Module, device: torch.device) -> Iterator[None]:
    modules = [] if is_accelerator(device) else model.modules()
    layers: list[Any] = [m for m in modules if type(m) is nn.Linear and m.weight.dtype == torch.float32]
    for layer in layers:
        whole_and_trained = type(layer.weight) is nn.Parameter and layer.weight.requires_grad
        layer.forward = _Packing(layer) if _HAS_MKL and whole_and_trained else partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
