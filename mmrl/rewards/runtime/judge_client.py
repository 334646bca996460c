"""Sends a judge's requests with the ``openai`` client, which retries them. Import this only once a judge is used."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

from mmrl.utils.errors import RewardError, brief
from mmrl.utils.internal_errors import needed

with needed("openai", "The reward ModelJudge"):
    import httpx2
    import openai

# These are about one request, such as a completion too long for the judge, or may pass. Other 3xx and 4xx never will.
_NOT_FATAL = (400, 408, 409, 413, 422, 429)
_MAX_RESPONSE_BYTES = 2**24


class _QuotaSpent(openai.OpenAIError):
    """The client lets its own exceptions through without a retry."""


class _HTTPClient(httpx2.AsyncClient):
    """Makes one attempt. It follows no redirect, which would take the request to wherever that points."""

    def __init__(self, key: str, timeout: float) -> None:
        super().__init__(limits=httpx2.Limits(max_connections=None))
        self._key, self._seconds = key, timeout

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        # The client adds keys and headers from OPENAI_* variables, which are not meant for this endpoint.
        headers = {name: request.headers[name] for name in ("Host", "Content-Type", "Content-Length")}
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        request.headers = httpx2.Headers({**headers, **authorization, "User-Agent": "mmrl"})
        body = bytearray()
        try:
            # httpx times each read, and some servers send blank lines for as long as they are busy.
            async with asyncio.timeout(self._seconds), aclosing(await super().send(request, stream=True)) as response:
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > _MAX_RESPONSE_BYTES:
                        raise httpx2.ReadError("the response did not end")
        except TimeoutError:
            raise httpx2.ReadTimeout(f"no response within {self._seconds:g} s") from None
        response = httpx2.Response(response.status_code, headers=response.headers, content=bytes(body), request=request)
        if "insufficient_quota" in [_field(response.text, "error", name) for name in ("code", "type")]:
            raise _QuotaSpent
        if response.is_success and not isinstance(_field(response.text, "choices", 0, "message"), dict):
            raise httpx2.DecodingError("the response is not a chat completion")
        return response


async def chat(
    url: str, key: str, bodies: Iterable[dict[str, Any]], timeout: float, retries: int, concurrency: int
) -> list[tuple[str, str | None]]:
    """For each request, the text of the reply, and the cause if it failed. A fatal error cancels all the others."""
    queue, results = enumerate(bodies), dict[int, tuple[str, str | None]]()

    async def work() -> None:
        for index, body in queue:
            results[index] = await _ask(client, body, key)

    client = openai.AsyncOpenAI(
        base_url=url, api_key="unused", timeout=None, max_retries=retries, http_client=_HTTPClient(key, timeout)
    )
    try:
        async with client, asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(results))]


async def _ask(client: openai.AsyncOpenAI, body: dict[str, Any], key: str) -> tuple[str, str | None]:
    judge = f"The judge at {client.base_url}chat/completions"
    try:
        response = await client.post("/chat/completions", body=body, cast_to=str)
    except _QuotaSpent:
        raise RewardError(f"{judge} says that its quota is spent. Add credit, or use another key or url.") from None
    except openai.APIConnectionError as error:
        return "", redact(brief(error.__cause__ or error), key)
    except openai.APIStatusError as error:
        cause = f"HTTP {error.status_code} {' '.join(redact(error.response.text, key).split())[:200]}".strip()
        if error.status_code < 500 and error.status_code not in _NOT_FATAL:
            raise RewardError(f"{judge} returned {cause}. Check its url, model and key.") from None
        return "", cause
    text = _field(response, "choices", 0, "message", "content")
    return text if isinstance(text, str) else "", None


def _field(text: str, *path: str | int) -> Any:
    """The value at a path in a JSON text, or None."""
    try:
        value = json.loads(text)
        for step in path:
            value = value[step]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return value


def redact(text: str, key: str) -> str:
    """A server may echo the key that it was sent."""
    return text.replace(key, "[key]") if key else text
