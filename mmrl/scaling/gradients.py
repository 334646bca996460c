"""Accumulating and clipping a gradient, the same way under every strategy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import local


@contextmanager
def accumulating(strategy: Any, policy: nn.Module, last: bool) -> Iterator[None]:
    """One micro-batch. Gradients are all-reduced only after the last."""
    if isinstance(policy, FSDPModule):
        policy.set_requires_all_reduce(last)
    with nullcontext() if last else getattr(strategy, "block_backward_sync", nullcontext)():
        yield


def clip_by_global_norm(weights: Sequence[Tensor], limit: float | None, ranks: Ranks) -> float:
    """Scale the gradients down to a norm, taken over all shards. Returns the norm that they had."""
    for weight in weights:
        if weight.grad is None:  # skipping work must not skip a weight's momentum
            weight.grad = torch.zeros_like(weight)
    gradients = [local(weight.grad) for weight in weights]  # type: ignore[arg-type]
    norm = get_total_norm([gradient for gradient in gradients if gradient.numel()]).float().cpu()
    if isinstance(weights[0], DTensor):
        copies = ranks.count // weights[0].device_mesh.shape[-1]
        norm = (ranks.sum(norm.square()) / copies).sqrt()
    if limit is not None and limit < norm < torch.inf:
        torch._foreach_mul_(gradients, limit / (float(norm) + 1e-6))
    return float(norm)
