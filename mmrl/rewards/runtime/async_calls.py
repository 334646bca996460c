"""Lets synchronous code call a user's functions, whether or not they are async."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

_MAX_CONCURRENCY = 64


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is an async function, or an object that is called like one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def call_each(function: Callable[[Any], Any], items: Iterable[Any], keep_errors: bool = False) -> list[Any]:
    """The function's result for each item. Async calls run concurrently.

    Args:
        function: What to call.
        items: The one argument of each call.
        keep_errors: Give a call's exception as its result, and do not raise it.
    """
    results = []
    for item in items:
        try:
            results.append(function(item))
        except Exception as error:
            if not keep_errors:
                raise
            results.append(error)
    if not any(map(inspect.isawaitable, results)):
        return results
    results = run_blocking(_loop().run_until_complete, _gather(results))
    for result in results:
        if isinstance(result, SystemExit) or (isinstance(result, Exception) and not keep_errors):
            raise result
    return results


async def _gather(results: list[Any]) -> list[Any]:
    semaphore = asyncio.Semaphore(_MAX_CONCURRENCY)

    async def settle(result: Any) -> Any:
        async with semaphore:
            try:
                return await result if inspect.isawaitable(result) else result
            except SystemExit as stop:  # it would stop the loop, and leave the other calls to run with the next batch
                return stop

    return await asyncio.gather(*map(settle, results), return_exceptions=True)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # One for the whole run, since an HTTP client's connections belong to the loop that opened them.
    return asyncio.new_event_loop()


def run_blocking(run: Callable[[Any], Any], coroutine: Any) -> Any:
    """``run(coroutine)``, in another thread if this one has a running event loop, as a notebook does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run, coroutine).result()
    return run(coroutine)
