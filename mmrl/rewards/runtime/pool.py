"""Spreads many calls over a pool of worker processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from mmrl.rewards.runtime.cores import cores_per_rank
from mmrl.utils.errors import RewardError
from mmrl.utils.worker_process import CallAborted, WorkerProcess

# A process is added for each so many calls in a batch. It costs about as much to start as they take, and then it stays.
_CALLS_PER_WORKER = 32
_MAX_WORKERS = 16


def reward_worker(build: Callable[[], Any], name: str) -> WorkerProcess:
    """A process that keeps what ``build`` makes, for the reward of that name."""
    message = f"The process for the reward {name!r} ended as it started. Fix the error that it printed above."
    return WorkerProcess(build, RewardError(message))


class WorkerPool:
    """As many ``reward_worker`` processes as the largest batch so far was worth, and this rank has cores for."""

    def __init__(self, build: Callable[[], Any], name: str) -> None:
        self.build, self.name = build, name
        self._workers = [reward_worker(build, name)]

    def map(self, method: str, calls: Sequence[tuple[Any, ...]], timeout: float) -> list[Any]:
        """What the method returns for each tuple of arguments, in order. An aborted call gives its exception."""
        if len(calls) // _CALLS_PER_WORKER > len(self._workers):
            wanted = min(len(calls) // _CALLS_PER_WORKER, cores_per_rank(), _MAX_WORKERS)
            self._workers += [reward_worker(self.build, self.name) for _ in range(wanted - len(self._workers))]
        workers = self._workers[: len(calls)]
        idle: SimpleQueue[WorkerProcess] = SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def call(arguments: tuple[Any, ...]) -> Any:
            worker = idle.get()
            try:
                return worker.call(method, *arguments, timeout=timeout)
            except CallAborted as aborted:
                return aborted
            finally:
                idle.put(worker)

        if len(workers) <= 1:
            return list(map(call, calls))
        # The threads only wait. After an error or Ctrl-C, the calls that have not begun are dropped.
        threads = ThreadPoolExecutor(len(workers))
        try:
            return list(threads.map(call, calls))
        finally:
            threads.shutdown(cancel_futures=True)

    def close(self) -> None:
        """End the processes. They start again when they are needed."""
        for worker in self._workers:
            worker.close()
        del self._workers[1:]
