"""The account of one GPU: the memory that it holds, and the work of each phase."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

GIB = 2**30


@dataclass
class Cost:
    """What some work takes on one GPU.

    Attributes:
        peak: The most bytes that tensors hold at once.
        flops: Those of matrix products and attention.
        device_ops: Operators that the host launches. Views and allocations launch nothing.
        host_syncs: Host syncs with the device.
        sent: Bytes that this GPU sends to the others.
    """

    peak: int = 0
    flops: int = 0
    device_ops: int = 0
    host_syncs: int = 0
    sent: int = 0

    def add(self, other: "Cost", held: int = 0) -> None:
        """Take in further work, done while this many more bytes are held."""
        self.peak = max(self.peak, other.peak + held)
        self.flops += other.flops
        self.device_ops += other.device_ops
        self.host_syncs += other.host_syncs
        self.sent += other.sent


class Ledger:
    """Knows which storages are on the GPU, and adds up costs.

    Attributes:
        held: The bytes in use now.
        cost: Where work is counted now.
        phases: The cost of each phase that has run.
    """

    def __init__(self) -> None:
        self.held = 0
        self.cost = Cost()
        self.phases: dict[str, Cost] = defaultdict(Cost)
        self._sizes: dict[int, int] = {}

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._sizes

    def hold(self, tensor: Tensor) -> None:
        """Count the tensor's storage until it is freed."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._free, id(storage)).atexit = False
            self.resize(storage, storage.nbytes())

    def size(self, storage: UntypedStorage) -> int | None:
        """The bytes that a storage counts for, or None if it is on the host."""
        return self._sizes.get(id(storage))

    def resize(self, storage: UntypedStorage, size: int) -> None:
        self.held += size - self._sizes[id(storage)]
        self._sizes[id(storage)] = size
        self.cost.peak = max(self.cost.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    @contextmanager
    def apart(self) -> Iterator[Cost]:
        """Count the work of this block in a cost of its own, and nowhere else."""
        outer, self.cost = self.cost, Cost(self.held)
        try:
            yield self.cost
        finally:
            self.cost = outer

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the work of this block under a name. That of a phase within it is left to that phase."""
        total = self.phases[name]
        with self.apart() as cost:
            yield
        total.add(cost)
