"""A second device, which computes on the CPU and keeps CUDA's rules for mixing devices.

``install`` changes torch for good: the device becomes its accelerator. So call it in a process of its own.
It has no streams, collectives, compiler or graphs.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.second_device_attention import KERNELS

NAME = "second"
aten = torch.ops.aten


def _operators(names):
    return {getattr(aten, name) for name in names.split()}


_COPIES = _operators("copy_ _to_copy _foreach_copy_ _has_compatible_shallow_copy_type")
_INDEXING = _operators("index index_put index_put_ _index_put_impl_")
# Element-wise operators take a CPU scalar as an input, and so do these.
_TAKE_SCALARS = _operators("fill fill_ masked_fill masked_fill_ index_fill index_fill_ floor_divide _foreach_mul_")
_TAKE_SCALARS |= _operators("eq_ ne_ lt_ le_ gt_ ge_ floor_divide_ _efficient_attention_backward")
_PRODUCTS = _operators("mm bmm addmm baddbmm mv addmv dot")
# The host needs these results, or their sizes.
_WAITS = _operators("_local_scalar_dense equal nonzero masked_select _unique2 unique_consecutive unique_dim bincount")
_UNSET = _operators("empty empty_like empty_strided new_empty new_empty_strided")
_FACTORIES = "empty empty_strided arange full zeros ones eye linspace scalar_tensor rand randn randint randperm"
# Of CUDA's lists for autocast, what models and losses use.
_AUTOCAST_LOWER = "linear matmul mm bmm addmm baddbmm mv einsum conv2d conv3d scaled_dot_product_attention"
_AUTOCAST_FLOAT = "softmax log_softmax layer_norm sum cumsum logsumexp exp expm1 log log1p pow reciprocal rsqrt"
# CUDA's histc takes integers too, as mixtures of experts need.
KERNELS[aten.histc] = lambda values, *rest: torch.histc(values.float(), *rest).to(values.dtype)


@dataclass
class Counts:
    """The calls of each operator, and how often each made the host wait for the device."""

    calls: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


_counts = [Counts()]
_generator = torch.Generator()


@contextmanager
def counting():
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


class DeviceTensor(torch.Tensor):
    """A tensor on the device. ``host`` has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = cls._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    # With these two, Module.to moves a parameter in place, as it does to CUDA.
    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return DeviceTensor(tensors["host"])

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)


def _map(function, value):
    """Apply a function to the tensors in an operator's arguments or results. It is faster than pytree."""
    if type(value) in (list, tuple):
        return type(value)([each if type(each) is int else _map(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _is_here(tensor):
    return isinstance(tensor, DeviceTensor)


@cache
def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


@contextmanager
def _own_random_numbers():
    outside = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outside)


def _run(operator, *args, **kwargs):
    if _is_composite(operator):  # these arrive whole in inference mode
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.host if _is_here(tensor) else tensor

    inner, options = _map(unwrap, args), {name: _map(unwrap, each) for name, each in kwargs.items()}
    kind, target = operator.overloadpacket, kwargs.get("device")
    leaves = target is not None and target.type != NAME
    _check(operator, args, kwargs, tensors)
    for counts in _counts:
        counts.calls[kind.__name__] += 1
        if _waits(operator, args, kwargs, leaves):
            counts.waits[kind.__name__] += 1
    if operator.namespace not in ("aten", "prims"):  # a custom operator's own code runs on the device too
        return operator.redispatch(torch._C.DispatchKeySet(DispatchKey.PrivateUse1), *args, **kwargs)

    if target is not None and not leaves:
        options["device"] = torch.device("cpu")
    with _own_random_numbers() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        results = KERNELS.get(kind, operator)(*inner, **options)
    if kind in _UNSET and results.is_floating_point():
        results.fill_(torch.nan)  # a GPU's allocator hands out used memory
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    if operator._schema.is_mutable:
        given = {id(tensor.host if _is_here(tensor) else tensor): tensor for tensor in tensors}
        return _map(lambda result: given[id(result)] if id(result) in given else DeviceTensor(result), results)
    return results if leaves else _map(DeviceTensor, results)


def _check(operator, args, kwargs, tensors):
    kind = operator.overloadpacket
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {operator}")
    if kind in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operator} is not implemented for {args[0].dtype}")
    strays = [tensor for tensor in tensors if not _is_here(tensor)]
    if len(strays) in (0, len(tensors)) or kind in _COPIES:
        return
    if kind in _INDEXING:  # indices may be on the CPU, and so may one value
        allowed = _is_here(args[0]) and all(_is_here(values) or not values.ndim for values in args[2:3])
    else:
        written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
        takes_scalars = torch.Tag.pointwise in operator.tags or kind in _TAKE_SCALARS
        allowed = takes_scalars and all(not tensor.ndim and tensor is not written for tensor in strays)
    if not allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu, in {operator}")


def _waits(operator, args, kwargs, leaves):
    """Whether CUDA would empty its queue here. It does for a blocking copy in either direction.

    This errs on the high side: CUDA sets ``x[mask] = 0`` without a wait.
    """
    kind = operator.overloadpacket
    if kind is aten._to_copy:
        return leaves or not (_is_here(args[0]) or kwargs.get("non_blocking"))
    if kind is aten.copy_:
        return not _is_here(args[0]) or not (_is_here(args[1]) or any(args[2:]))
    if kind in _INDEXING:
        return any(not _is_here(index) or index.dtype == torch.bool for index in args[1] if index is not None)
    return kind in _WAITS or (operator is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None)


def _autocast(operator, lower, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if lower else torch.float32

    def cast(tensor):
        eligible = _is_here(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return operator(*_map(cast, args), **{name: _map(cast, each) for name, each in kwargs.items()})


def _overloads(names):
    overloads = [getattr(kind, name) for kind in _operators(names) for name in kind.overloads()]
    known = [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
    return [each for each in known if not each._schema.is_mutable]


class _Backend(_DummyBackendModule):
    """What ``torch.cuda`` is to CUDA."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed ^ 1)  # a seed gives CUDA other numbers than it gives the CPU

    def device(self, device):
        return nullcontext()


def install():
    """Make ``torch.device(NAME)`` work in this process."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.accelerator.synchronize = lambda device=None: _counts[-1].waits.update(["synchronize"])
    torch.autograd.set_multithreading_enabled(False)
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _Backend.libraries = library, fallbacks  # what they register lasts only as long as they do
    # Operators with no tensor argument, and those that torch.tensor and Tensor.item call past a subclass.
    for operator in _overloads(f"{_FACTORIES} _local_scalar_dense"):
        if not _is_composite(operator):
            library.impl(operator, partial(_run, operator), "PrivateUse1")
    library.impl("_copy_from", lambda source, to, *rest: _run(aten.copy_.default, to, source, *rest), "PrivateUse1")
    for names, lower in ((_AUTOCAST_LOWER, True), (_AUTOCAST_FLOAT, False)):
        for operator in _overloads(names):
            library.impl(operator, partial(_autocast, operator, lower), "AutocastPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
