"""Saves memory in a pass with gradient, by making again what is cheap to make.

About half of what autograd keeps of a transformer's block are products, activations and copies of other things that it
keeps: the norms' outputs, the inside of the gated MLP, and the prompt's keys for each answer. Those are dropped, and
worked out again to the same bits when the backward pass asks for them. No matrix product is repeated.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu

Maker = Callable[[], Tensor]


def recomputing() -> AbstractContextManager[None]:
    """For a forward that changes no tensor in place once it has been used, since autograd cannot check that here."""
    return saved_tensors_hooks(_pack, lambda make: make())


def recomputable(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """``work(*inputs)``, where that is a cheap copy. Under ``remaking``, autograd keeps the inputs in its place."""
    output: Any = work(*inputs)
    if output.requires_grad:
        output._mmrl_made = partial(work, *(each.detach() for each in inputs)), output._version
    return output


def _pack(saved: Tensor) -> Maker:
    whole = saved if saved._base is None else saved._base
    make, version = getattr(whole, "_mmrl_made", None) or (_maker(whole.grad_fn), 0)
    if make is None or whole._version != version or not whole.is_contiguous():
        kept = saved.detach()  # with its history, a saved output would keep itself alive
        return lambda: kept
    dtype, view = whole.dtype, (saved.shape, saved.stride(), saved.storage_offset())
    return lambda: make().to(dtype).contiguous().as_strided(*view)


def _maker(node: Any) -> Maker | None:
    """What gives a node's output from the tensors that the node keeps for its own gradient."""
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
