"""Replays a step as a CUDA graph, so that the host launches it once and not kernel by kernel."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch


@dataclass
class _Recorder:
    """The last graph is kept so that the next can use its memory. It is never replayed after that."""

    stream: torch.cuda.Stream
    last: torch.cuda.CUDAGraph | None = None


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))


@contextmanager
def without_syncs() -> Iterator[None]:
    """Within this, an operator that makes the host wait for the GPU raises an error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Replayed:
    """Runs a step as it is the first time, records it the second, and from then on replays it.

    Args:
        step: Works in place, on tensors that stay where they are, and never waits for the device.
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
        if not self.warm:  # whatever is compiled or tuned at a first call cannot be recorded
            self.warm = True
            self.step()
            return
        self.graph = self.graph or self._record()
        self.graph.replay()

    def _record(self) -> torch.cuda.CUDAGraph:
        # A graph cannot take memory that torch has cached, or free it while recording. torch.cuda.graph therefore
        # waits for the device and frees it all each time, and the update that follows pays to get it back.
        if torch.cuda.mem_get_info(self.device)[0] < self.scratch:
            torch.cuda.empty_cache()
        recorder, graph = _recorder(self.device), torch.cuda.CUDAGraph()
        last, recorder.last = recorder.last, None  # a recording that fails spoils its pool
        with torch.cuda.stream(recorder.stream):
            # Other threads, such as NCCL's watchdog, may go on using CUDA.
            graph.capture_begin(pool=last.pool() if last else None, capture_error_mode="thread_local")
            try:
                self.step()
            finally:
                graph.capture_end()
        recorder.last = graph
        return graph
