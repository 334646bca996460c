"""Spreads many calls over several processes that can be killed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from mmrl.rewards.runtime.cores import cores_per_rank
from mmrl.rewards.runtime.worker import Overrun, Worker

# A process is added for each so many calls in a batch. It costs about as much to start as they take, and then it stays.
_CALLS_PER_WORKER = 32
_MOST_WORKERS = 16


class WorkerPool:
    """As many of a ``Worker`` as the largest batch so far was worth, and this rank has cores for.

    Args:
        build: As for ``Worker``.
        name: As for ``Worker``.
    """

    def __init__(self, build: Callable[[], Any], name: str) -> None:
        self.build, self.name = build, name
        self._workers = [Worker(build, name)]

    def map(self, method: str, calls: Sequence[tuple[Any, ...]], seconds: float) -> list[Any]:
        """What the method returns for each tuple of arguments, in order. A call that overran gives its ``Overrun``."""
        if len(calls) // _CALLS_PER_WORKER > len(self._workers):
            wanted = min(len(calls) // _CALLS_PER_WORKER, cores_per_rank(), _MOST_WORKERS)
            self._workers += [Worker(self.build, self.name) for _ in range(wanted - len(self._workers))]
        workers = self._workers[: len(calls)]
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def call(arguments: tuple[Any, ...]) -> Any:
            worker = idle.get()
            try:
                return worker.call(method, *arguments, seconds=seconds)
            except Overrun as overrun:
                return overrun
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
