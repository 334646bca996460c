"""Runs a recurrent layer's scan once for each shape. It takes thousands of operators, and every layer has the same."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from mmrl.planning.ledger import Cost, Ledger

SCAN = "torch_chunk_gated_delta_rule"  # its name in the files of Qwen3.5 and Qwen3-Next

Layout = tuple[torch.Size, torch.dtype]


@dataclass
class _Measured:
    """Peaks are those above what was held before. ``saved`` is the bytes that are kept for the backward pass."""

    forward: Cost
    backward: Cost
    saved: int
    output: Layout


class RepeatedScan:
    """Counts the cost of a scan's first call, and of its backward pass, for each call of that shape."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._measured: dict[Hashable, _Measured] = {}

    def __call__(self, scan: Callable[..., Any], *args: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        if options.get("output_final_state"):  # a sampler's prefill
            return scan(*args, g=g, beta=beta, **options)
        inputs = (*args, g, beta)
        key = (torch.is_grad_enabled(), *((each.shape, each.dtype, each.requires_grad) for each in inputs))
        if key not in self._measured:
            self._measured[key] = self._measure(lambda *x: scan(*x[:-2], g=x[-2], beta=x[-1], **options)[0], inputs)
        return _Counted.apply(self.ledger, self._measured[key], *inputs), None

    def _measure(self, work: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> _Measured:
        ledger, start = self.ledger, self.ledger.held
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
        # These hooks keep gradient checkpointing from seeing this graph.
        with saved_tensors_hooks(Tensor.detach, lambda each: each):
            with ledger.apart() as forward:
                output = work(*leaves)
            saved, gradient = max(0, ledger.held - start - output.nbytes), torch.empty_like(output)
            held = ledger.held
            with ledger.apart() as backward, torch.autocast(output.device.type, enabled=False):
                if output.requires_grad:
                    torch.autograd.grad(output, [each for each in leaves if each.requires_grad], gradient)
        costs = replace(forward, peak=forward.peak - start), replace(backward, peak=backward.peak - held)
        return _Measured(*costs, saved, (output.shape, output.dtype))


class _Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ledger: Ledger, measured: _Measured, *inputs: Tensor) -> Tensor:
        ledger.cost.add(measured.forward, ledger.held)
        ctx.ledger, ctx.cost, ctx.inputs = ledger, measured.backward, [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(inputs[0].new_empty(measured.saved // 4, dtype=torch.float32))
        return inputs[0].new_empty(measured.output[0], dtype=measured.output[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        ctx.ledger.cost.add(ctx.cost, ctx.ledger.held)
        return None, None, *(saved.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)
