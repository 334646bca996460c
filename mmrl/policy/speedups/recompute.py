"""Saves memory by recomputing cheap activations in the backward pass.

About half of what autograd saves in a decoder layer is cheap to derive from other saved tensors: the norms' outputs,
the inside of the gated MLP, and the prompt's keys for each completion. Those are dropped, and recomputed bit for bit.
No matmul is repeated.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu

Recompute = Callable[[], Tensor]


def recomputing() -> AbstractContextManager[None]:
    """For a forward that changes no tensor in place once it has been used, since autograd cannot check that here."""
    return saved_tensors_hooks(_pack, lambda recompute: recompute())


def recomputable(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """``work(*inputs)``, where that is a cheap copy. Under ``recomputing``, autograd saves the inputs instead."""
    output: Any = work(*inputs)
    if output.requires_grad:
        output._mmrl_recompute = partial(work, *(each.detach() for each in inputs)), output._version
    return output


def _pack(saved: Tensor) -> Recompute:
    whole = saved if saved._base is None else saved._base
    recompute, version = getattr(whole, "_mmrl_recompute", None) or (_recompute_of(whole.grad_fn), 0)
    if recompute is None or whole._version != version or not whole.is_contiguous():
        kept = saved.detach()  # with its history, a saved output would keep itself alive
        return lambda: kept
    dtype, view = whole.dtype, (saved.shape, saved.stride(), saved.storage_offset())
    return lambda: recompute().to(dtype).contiguous().as_strided(*view)


def _recompute_of(node: Any) -> Recompute | None:
    """Recomputes a node's output from the tensors that it saves for its own gradient."""
    if node is not None and node.name() == "ToCopyBackward0":  # mixed precision casts the input of each linear layer
        node = node.next_functions[0][0]
    if node is None:
        return None
    if node.name() == "SiluBackward0":
        return lambda: silu(node._saved_self)
    # A product keeps a factor only if the other one needs a gradient.
    if node.name() == "MulBackward0" and all(factor is not None for factor, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None
