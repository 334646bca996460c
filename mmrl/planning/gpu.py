"""A simulated GPU: torch's operators run on fake tensors, and are counted in a ledger."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mmrl.planning.collectives import bytes_sent, finished
from mmrl.planning.fake import EMPTY, SMALL, FakeTensor, Operation, describe, fake, run, tensors_in, with_values
from mmrl.planning.flops import flops_of
from mmrl.planning.ledger import Ledger
from mmrl.utils.devices import as_if_on_a_gpu

aten = torch.ops.aten

_PLAIN = {Tensor, FakeTensor, torch.nn.Parameter}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The simulated GPU is called "cpu" too. A tensor on the host gives this very object as its device.
_HOST = torch.device("cpu")
_DEVICE_OF = Tensor.device.__get__


@dataclass(frozen=True)
class Device:
    """What each rank runs on.

    Attributes:
        capacity: Its bytes.
        is_gpu: Whether the code takes a GPU's path, or a CPU's.
    """

    capacity: int
    is_gpu: bool = True

    @property
    def for_tensors(self) -> int:
        """The rest is left for CUDA's context, NCCL's buffers and the gaps in torch's allocator."""
        return self.capacity * 7 // 8


@contextmanager
def simulated(device: Device) -> Iterator[Ledger]:
    """Within this, a ``torch.device("cpu")`` stands for the device, and the string ``"cpu"`` for the host."""
    ledger = Ledger()
    real_resize = UntypedStorage.resize_

    # FSDP frees and refills gathered weights by resizing their storage, which no operator shows.
    def size(storage: UntypedStorage) -> int:
        entered = ledger.size(storage)
        return storage.nbytes() if entered is None else entered

    def resize(storage: UntypedStorage, wanted: int) -> UntypedStorage:
        (real_resize if ledger.size(storage) is None else ledger.resize)(storage, wanted)
        return storage

    with (
        patch.object(UntypedStorage, "size", size),
        patch.object(UntypedStorage, "resize_", resize),
        _as_a_gpu(lambda: max(0, device.for_tensors - ledger.held)) if device.is_gpu else nullcontext(),
        _Operators(ledger) as operators,
        _Transfers(ledger, operators),
    ):
        yield ledger


@contextmanager
def _as_a_gpu(free_memory: Callable[[], int]) -> Iterator[None]:
    # On a GPU, optimisers and clipping work on all the weights at once, which takes fewer operators and more memory.
    with (
        patch.object(_foreach_utils, "_foreach_supported_types", [*_PLAIN, DTensor]),
        patch("torch.optim.optimizer._foreach_supported_types", [*_PLAIN, DTensor]),
        patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
        as_if_on_a_gpu(free_memory),
    ):
        yield


class _Operators(TorchDispatchMode):
    """An operator is on the GPU if one of its tensors is, or if it makes a fake tensor from nothing."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.entering = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and hiding each call from the compiler takes time

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape
            return func(*args, **kwargs)
        if DTensor in types and func._schema.name.startswith(("aten::_fused_", "aten::_foreach_")):
            # An optimiser's step. DTensor's time to find that shards line up grows with the square of their number.
            args = tree_map_only(DTensor, lambda each: each._local_tensor, args)
        elif not _PLAIN.issuperset(types):
            return NotImplemented  # a DTensor first turns this into operators on its shard
        op, tensors = describe(func), tensors_in((*args, *kwargs.values()))
        result = finished(op, args) if func.namespace == "c10d" else run(op, args, kwargs, tensors)
        if self.entering and not op.view:
            self._enter(op, args, kwargs, tensors, result)
        return result

    def _enter(self, op: Operation, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> None:
        ledger, cost = self.ledger, self.ledger.cost
        placed = [ledger.holds(each) for each in tensors]
        # FSDP and transformers make weights from nothing, or from the meta device, in ways that only this sees.
        weight = op.factory and (type(result) is FakeTensor or bool(tensors)) and all(t.is_meta for t in tensors)
        if not (any(placed) or weight):
            return
        for each in tensors_in([result]):
            if not each.is_meta and not op.mutates:
                ledger.hold(each)
        if op.packet in EMPTY:
            return
        cost.device_ops += op.packet is not aten._local_scalar_dense
        cost.host_syncs += _syncs(op, args, kwargs, tensors, placed)
        if op.heavy:
            cost.flops += flops_of(op, args, kwargs, result)
        elif "c10d" in op.func.namespace:
            cost.sent += bytes_sent(op, args, result)


def _syncs(op: Operation, args: Any, kwargs: Any, tensors: list[Tensor], placed: list[bool]) -> bool:
    if op.packet in _INDEXING:  # a mask's count is read back, and indices on the host are copied over
        masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masked or any(not on and each.ndim > 0 for each, on in zip(tensors, placed, strict=True))
    if op.packet is aten.copy_:
        return placed[0] != placed[1] and tensors[1].ndim > 0 and not (len(args) > 2 and args[2])
    return op.reads_values and kwargs.get("output_size") is None


class _Transfers(TorchFunctionMode):
    """Sees what no operator would on a CPU: tensors that are made on the GPU, sent to it or read from it."""

    def __init__(self, ledger: Ledger, operators: _Operators) -> None:
        super().__init__()
        self.ledger = ledger
        self.operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WATCHED and self._is_plain(args[0]):
            return _WATCHED[func](self, func, args, kwargs)
        result = func(*args, **kwargs)
        if "device" in kwargs and _is_gpu(kwargs["device"]) and self._is_plain(result):
            if func is torch.empty:
                self.ledger.hold(result)
            self._arrived(result, syncs=func in (torch.tensor, torch.as_tensor))
        return result

    def _device(self, func: Any, args: Sequence[Any], kwargs: Any) -> torch.device:
        return func(*args) if self.ledger.holds(args[0]) else _HOST

    def _to(self, func: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        tensor, target = args[0], kwargs.get("device", args[1] if len(args) > 1 else None)
        if isinstance(target, Tensor):
            to_gpu = not self._is_plain(target) or self.ledger.holds(target)
        elif isinstance(target, str | torch.device) and torch.device(target).type == "cpu":
            to_gpu = _is_gpu(target)
        else:
            return func(*args, **kwargs)
        if to_gpu == self.ledger.holds(tensor):
            return func(*args, **kwargs)
        if not to_gpu:
            return self._read(lambda: func(*args, **{**kwargs, "copy": True}))
        with self._unentered():
            moved = func(*args, **kwargs)
            pixels = tensor.dtype == torch.uint8 and tensor.numel() > SMALL
            moved = fake(moved.shape, moved.dtype) if pixels else moved.clone()
        self._arrived(moved, syncs="non_blocking" not in kwargs)
        return moved

    def _cpu(self, func: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        return self._read(args[0].clone) if self.ledger.holds(args[0]) else args[0]

    def _values(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        self.ledger.cost.host_syncs += self.ledger.holds(args[0])
        with self._unentered():
            return func(with_values(args[0]), **kwargs)

    def _new_tensor(self, func: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        result = func(*args, **kwargs)
        if self.ledger.holds(args[0]):
            self._arrived(result, syncs=True)
        return result

    def _read(self, copy: Any) -> Tensor:
        self.ledger.cost.device_ops += 1
        self.ledger.cost.host_syncs += 1
        with self._unentered():
            return copy()

    def _arrived(self, tensor: Tensor, syncs: bool) -> None:
        if not self.ledger.holds(tensor):
            self.ledger.hold(tensor)
            self.ledger.cost.device_ops += 1
            self.ledger.cost.host_syncs += syncs

    @contextmanager
    def _unentered(self) -> Iterator[None]:
        self.operators.entering = False
        try:
            yield
        finally:
            self.operators.entering = True

    @staticmethod
    def _is_plain(value: Any) -> bool:
        # Within vmap, by which transformers builds some masks, a tensor has no storage of its own.
        return type(value) in _PLAIN and not value.is_meta and not torch._C._functorch.is_batchedtensor(value)


_WATCHED = {
    _DEVICE_OF: _Transfers._device,
    Tensor.to: _Transfers._to,
    Tensor.cpu: _Transfers._cpu,
    Tensor.tolist: _Transfers._values,
    Tensor.numpy: _Transfers._values,
    Tensor.new_tensor: _Transfers._new_tensor,
}


def _is_gpu(device: Any) -> bool:
    return isinstance(device, torch.device) and device.type == "cpu" and device is not _HOST
