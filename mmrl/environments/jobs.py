"""Runs users' tools and environments beside the sampler, under a time limit."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

_local = threading.local()
_starting = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []
_blocked: set[asyncio.AbstractEventLoop] = set()
# A loop that has not cancelled a coroutine this many seconds after its time is blocked.
_GRACE = 1.0


class Job:
    """Work in a thread of its own. One that runs out of time is left behind, and does not keep the process alive.

    Args:
        work: The user's code.
        timeout: Its seconds.
        then: What to make of its result. That is mmrl's own work, and has no limit.
    """

    def __init__(self, work: Callable[[], Any], timeout: float, then: Callable[[Any], Any] = lambda each: each) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.future: Future[Any] = Future()
        threading.Thread(target=self._run, args=(work, then), name="mmrl-tool", daemon=True).start()

    def _run(self, work: Callable[[], Any], then: Callable[[Any], Any]) -> None:
        _local.deadline = self.deadline
        try:
            result = awaited(work())
            if time.monotonic() < self.deadline:
                self.deadline = math.inf
                self.future.set_result(then(result))
        except BaseException as error:  # even sys.exit
            self.future.set_exception(error)

    @property
    def over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline

    def result(self) -> Any:
        """Waits for it. Raises its error, or ``TimeoutError``."""
        while not self.over:
            wait_for_any([self])
        if not self.future.done():
            raise TimeoutError(f"no result within the tool_timeout of {self.timeout:g} s")
        if error := self.future.exception():
            raise error if isinstance(error, Exception) else RuntimeError(repr(error))
        return self.future.result()


def wait_for_any(jobs: Collection[Job]) -> None:
    """Until one of them is done or out of time."""
    left = min(job.deadline for job in jobs) - time.monotonic()
    wait([job.future for job in jobs], None if left == math.inf else max(0, left), FIRST_COMPLETED)


def awaited(result: Any) -> Any:
    """What a function gave, once it is there if the function is async. A job's coroutine is cancelled with it."""
    if not inspect.isawaitable(result):
        return result
    left = getattr(_local, "deadline", math.inf) - time.monotonic()
    loop = _loop()
    future = asyncio.run_coroutine_threadsafe(_within(result, None if left == math.inf else left), loop)
    if left < math.inf and not wait([future], max(0, left) + _GRACE).done:
        _blocked.add(loop)
        loop.call_soon_threadsafe(_blocked.discard, loop)
    if isinstance(found := future.result(), SystemExit):
        raise found
    return found


async def _within(result: Awaitable[Any], seconds: float | None) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await result
    except SystemExit as stop:  # it would stop the loop
        return stop


def _loop() -> asyncio.AbstractEventLoop:
    # One for the whole run, since an HTTP client's connections belong to the loop that opened them. Another
    # stands in while a tool hangs without awaiting.
    with _starting:
        if (loop := next((each for each in _loops if each not in _blocked), None)) is None:
            _loops.append(loop := asyncio.new_event_loop())
            threading.Thread(target=loop.run_forever, name="mmrl-async-tools", daemon=True).start()
    return loop
