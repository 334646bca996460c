"""Replays a step as a CUDA graph, which saves the kernel launches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch


@dataclass
class _Capturer:
    """The last graph is kept so that the next can use its memory. It is never replayed after that."""

    stream: torch.cuda.Stream
    last: torch.cuda.CUDAGraph | None = None


@cache
def _capturer(device: torch.device) -> _Capturer:
    return _Capturer(torch.cuda.Stream(device))


@contextmanager
def without_syncs() -> Iterator[None]:
    """Raise on any host sync."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Replayed:
    """Runs a step eagerly the first time, captures it the second, and from then on replays it.

    Args:
        step: Works in place, on tensors at fixed addresses, with no host sync.
        device: A CUDA device. Only the latest ``Replayed`` on it may be called.
        scratch: About how many bytes the step allocates.
    """

    def __init__(self, step: Callable[[], None], device: torch.device, scratch: int) -> None:
        self.step = step
        self.device = device
        self.scratch = scratch
        self.warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self.warm:  # whatever is compiled or tuned at a first call cannot be captured
            self.warm = True
            self.step()
            return
        self.graph = self.graph or self._capture()
        self.graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # A graph cannot take memory that torch has cached, or free it while capturing. torch.cuda.graph therefore
        # waits for the device and frees it all each time, and the update that follows pays to get it back.
        if torch.cuda.mem_get_info(self.device)[0] < self.scratch:
            torch.cuda.empty_cache()
        capturer, graph = _capturer(self.device), torch.cuda.CUDAGraph()
        last, capturer.last = capturer.last, None  # a failed capture spoils its pool
        with torch.cuda.stream(capturer.stream):
            # Other threads, such as NCCL's watchdog, may go on using CUDA.
            graph.capture_begin(pool=last.pool() if last else None, capture_error_mode="thread_local")
            try:
                self.step()
            finally:
                graph.capture_end()
        capturer.last = graph
        return graph
