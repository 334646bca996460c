"""Lets plain code call a user's functions, whether or not they are async."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

_MOST_AT_ONCE = 64


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is an async function, or an object that is called like one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def call_each(function: Callable[[Any], Any], items: Iterable[Any], keep_errors: bool = False) -> list[Any]:
    """The function's result for each item. Async calls run together.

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
    results = _run(_gather(results))
    for result in results:
        if isinstance(result, Exception) and not keep_errors:
            raise result
    return results


async def _gather(results: list[Any]) -> list[Any]:
    room = asyncio.Semaphore(_MOST_AT_ONCE)

    async def settle(result: Any) -> Any:
        async with room:
            return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(settle, results), return_exceptions=True)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # One for the whole run, since an HTTP client's connections belong to the loop that opened them.
    return asyncio.new_event_loop()


def _run(coroutine: Any) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_loop().run_until_complete, coroutine).result()
    return _loop().run_until_complete(coroutine)
