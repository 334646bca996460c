"""Fake tensors, which have a shape and no values, mixed with real ones.

Indices, masks and per-token scores are small, and the code branches on them, so they stay real. What is large is fake,
and a small result of something large is real zeros. torch's own ``FakeTensor`` cannot give up values in that way, and
takes several times as long over an operation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

# The most elements in a real result of fake tensors, and in a real table such as a rollout's [batch, token].
SMALL, _TABLE = 2**16, 2**25
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class FakeTensor(Tensor):
    """A CPU tensor whose storage has a size and no bytes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        return run(describe(func), args, kwargs, tensors_in((*args, *kwargs.values())))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({list(self.shape)}, {self.dtype})"


def fake(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    return Tensor._make_wrapper_subclass(FakeTensor, shape, strides, dtype=dtype, device=torch.device("cpu"))


@dataclass(frozen=True)
class Operation:
    """What kind of thing an operator is."""

    func: OpOverload
    packet: Any
    view: bool
    factory: bool
    mutates: bool
    reads_values: bool
    """Whether the host needs values, for the result or its shape."""
    heavy: bool
    """Whether it is a kernel of the model, which is never run, and which a CPU may lack."""


@cache
def describe(func: OpOverload) -> Operation:
    packet, name = func.overloadpacket, func.overloadpacket.__name__
    takes_tensors, gives_tensors = (
        any("Tensor" in str(each.type) for each in side) for side in (func._schema.arguments, func._schema.returns)
    )
    from_nothing = gives_tensors and not takes_tensors
    return Operation(
        func,
        packet,
        view=func.is_view or packet is aten._unsafe_view or torch.Tag.inplace_view in func.tags,
        factory=func.namespace == "aten" and (from_nothing or name.startswith("new_") or name.endswith("_like")),
        mutates=func._schema.is_mutable,
        reads_values=bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})
        and packet is not aten.index,
        heavy=packet in flop_registry
        or packet is aten._grouped_mm
        or "attention" in name
        or name.endswith("_backward")
        or func.namespace == "mmrl",
    )


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensors_in(value)
    return found


def run(op: Operation, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """An operator's result, on tensors that may be real, fake or on the meta device."""
    fakes = [each for each in tensors if type(each) is FakeTensor]
    device = kwargs.get("device")
    if device.type == "meta" if device else tensors and tensors[0].is_meta:
        return op.func(*_on_meta(args), **_on_meta(kwargs))
    if op.view:
        return _view(op, args, kwargs) if fakes else op.func(*args, **kwargs)
    if op.factory:
        return _make(op, args, kwargs, bool(fakes))
    if not fakes and not op.heavy and not any(each.is_meta or _is_spread(each) for each in tensors):
        return op.func(*args, **kwargs)
    if op.mutates and not op.func._schema.returns:
        return None
    if op.mutates and len(op.func._schema.returns) == 1 and op.func._schema.returns[0].alias_info:
        return kwargs.get("out", args[0])
    if op.packet is aten.masked_select:
        return _result([int(with_values(args[1]).expand(args[0].shape).sum())], None, args[0].dtype)
    if op.reads_values or not (op.heavy or op.mutates or any(each.numel() > SMALL for each in tensors)):
        return op.func(*tree_map_only(Tensor, with_values, args), **tree_map_only(Tensor, with_values, kwargs))
    if op.packet is aten._efficient_attention_backward:  # torch's meta kernel has other arguments than the operator
        return (*(_result(each.shape, None, each.dtype) for each in args[1:4]), None)
    if op.packet is aten._grouped_mm:  # its meta kernel takes bfloat16 alone, and the operator any float
        groups = [len(args[2])] if args[1].ndim == 2 else []
        return _result([*groups, args[0].shape[0], args[1].shape[-1]], None, args[0].dtype)
    if op.packet is aten.index:
        args = (args[0], [each for index in args[1] for each in _as_positions(index)])
    return _build(_infer(op, args, kwargs))


def with_values(tensor: Tensor) -> Tensor:
    """The tensor itself, or zeros for one that has no values."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if type(tensor) is FakeTensor or tensor.is_meta else tensor


def _is_spread(tensor: Tensor) -> bool:
    """The gradient of a sum is a small real tensor, expanded to the size of the large one that was summed."""
    return tensor.numel() > SMALL and tensor.is_floating_point() and _in_backward()


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _view(op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with no_dispatch():  # a view reads no values, so torch's own kernel can make it
        made = op.func(*args, **kwargs)
        if op.mutates:
            return made
        if isinstance(made, Tensor):
            return Tensor._make_subclass(FakeTensor, made)
        return [Tensor._make_subclass(FakeTensor, each) for each in made]


def _make(op: Operation, args: Sequence[Any], kwargs: dict[str, Any], from_fake: bool) -> Any:
    layout = _infer(op, args, kwargs)
    if not isinstance(layout, _Layout):
        return op.func(*args, **kwargs)
    size, floating = prod(layout.shape), layout.dtype.is_floating_point
    scores = op.packet not in EMPTY and len(layout.shape) <= 2 and layout.dtype.itemsize > 2 and not _in_backward()
    if size > (_TABLE if not from_fake and (scores or not floating) else SMALL):
        return fake(layout.shape, layout.dtype, layout.strides)
    if op.packet in EMPTY:
        return _zeros(layout.shape, layout.strides, layout.dtype)
    if args and isinstance(args[0], Tensor):
        like = args[0] if op.packet.__name__.endswith("_like") else torch.empty(0, dtype=args[0].dtype)
        args = (with_values(like), *args[1:])
    return op.func(*args, **kwargs)


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    return with_values(index).nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


@dataclass(frozen=True)
class _Layout:
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


_inferred: dict[Any, Any] = {}


def _infer(op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The layout of each result, from torch's meta kernel. Every layer asks the same, so they are cached."""
    key = (op.func, _key(args), tuple(kwargs), _key(kwargs.values()))
    if key not in _inferred:
        placed = {"device": "meta"} if "device" in kwargs or op.factory else {}
        made = op.func(*_on_meta(args), **_on_meta(kwargs) | placed)
        _inferred[key] = tree_map_only(Tensor, lambda each: _Layout(each.shape, each.stride(), each.dtype), made)
    return _inferred[key]


def _key(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype)
            if isinstance(each, Tensor)
            else _key(each)
            if isinstance(each, list | tuple)
            else (type(each), each)
            for each in values
        ]
    )


def _on_meta(values: Any) -> Any:
    if isinstance(values, Tensor) and not values.is_meta:
        return torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device="meta")
    if isinstance(values, dict):
        return {name: _on_meta(each) for name, each in values.items()}
    return [_on_meta(each) for each in values] if isinstance(values, list | tuple) else values


def _build(layout: Any) -> Any:
    if isinstance(layout, _Layout):
        return _result(layout.shape, layout.strides, layout.dtype)
    return type(layout)([_build(each) for each in layout]) if isinstance(layout, list | tuple) else layout


def _result(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    return _zeros(shape, strides, dtype) if prod(shape) <= SMALL else fake(shape, dtype, strides)


def _zeros(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    blank = torch.empty(shape, dtype=dtype) if strides is None else torch.empty_strided(shape, strides, dtype=dtype)
    blank.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return blank
