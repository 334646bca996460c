"""What the code needs to know about the device that it runs on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_simulated: list[Callable[[], int]] = []


@contextmanager
def as_if_on_a_gpu(free_memory: Callable[[], int]) -> Iterator[None]:
    """Within this, fake tensors on the CPU take a GPU's path, so that its memory and operations can be counted."""
    _simulated.append(free_memory)
    try:
        yield
    finally:
        _simulated.pop()


def is_simulated() -> bool:
    """Whether tensors have no values, so that nothing can be checked, compiled or captured."""
    return bool(_simulated)


def is_accelerator(device: torch.device) -> bool:
    """Whether the device is asynchronous, so that kernel launches and host syncs have a cost."""
    return device.type != "cpu" or is_simulated()


def free_memory(device: torch.device) -> int | None:
    """The bytes that torch can still allocate, or None if the device does not say."""
    if _simulated:
        return _simulated[-1]()
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def upload(values: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor to the device, without a host sync."""
    return values.to(device, non_blocking=torch.device(device).type not in ("cpu", "mps"))  # unsafe to those two
