"""A client for an OpenAI-compatible chat endpoint, with a time limit and retries."""

import json
import os
import random
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from mmrl.utils.errors import RewardError, brief, require

_WORTH_RETRYING = (408, 409, 429)
# These may be about one request, such as an answer too long for the judge. Other refusals are about the set-up.
_ABOUT_THE_REQUEST = (400, 413, 422)
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60.0
_LARGEST_REPLY = 2**24


class NoReply(Exception):
    """The endpoint gave nothing usable for one request."""


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """A redirect would take the key to wherever it points."""


class Endpoint:
    """Sends chats. The key is read from the environment for each request, and is kept nowhere."""

    def __init__(self, url: str, api_key_env: str | None, timeout: float, retries: int) -> None:
        # No message repeats these two options until they are known to hold no secret.
        parts = urlsplit(url)
        require(
            parts.scheme in ("http", "https") and bool(parts.hostname),
            "The judge's url must start with http:// or https://, and usually ends in /v1.",
        )
        require(
            "@" not in parts.netloc and not parts.query,
            "The judge's url is saved with the run's config, so it cannot hold a password or a query. "
            "Put the key in an environment variable, and name that in api_key_env.",
        )
        require(0 < timeout < 1e6, f"The judge's timeout must be a positive number of seconds, got {timeout}.")
        require(retries >= 0, f"The judge's retries must be 0 or more, got {retries}.")
        self.url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.api_key_env, self.timeout, self.retries = api_key_env, timeout, retries
        require(
            api_key_env is None or (self._key.isascii() and self._key.isprintable() and bool(self._key)),
            "The judge's api_key_env must be the name of an environment variable that holds the key, and it is not. "
            "Export the variable, and give its name, never the key itself.",
        )

    @property
    def _key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip() if self.api_key_env else ""

    def ask(self, body: dict[str, Any]) -> str:
        """The text of the reply."""
        for attempt in range(self.retries + 1):
            # The jitter keeps requests that failed together from coming back together.
            wait = _FIRST_WAIT * 2 ** min(attempt, 10) * random.SystemRandom().uniform(1, 1.5)
            try:
                return self._post(body)
            except HTTPError as error:
                cause = self._refusal(error)
                asked = error.headers.get("Retry-After", "")
                wait = float(asked) if asked.isdecimal() else wait
            except (OSError, HTTPException, NoReply) as error:
                cause = str(error) if isinstance(error, NoReply) else brief(error)
            if attempt < self.retries:
                time.sleep(min(wait, _LONGEST_WAIT))
        raise NoReply(self.without_key(cause))

    def _refusal(self, error: HTTPError) -> str:
        """What the endpoint said, if another try may help."""
        with error:
            try:
                said = self.without_key(error.read(4096).decode(errors="replace"))
            except (OSError, HTTPException):
                said = ""
        cause = f"HTTP {error.code} {' '.join(said.split())[:200]}".strip()
        if error.code in _ABOUT_THE_REQUEST:
            raise NoReply(cause) from None
        if error.code < 500 and error.code not in _WORTH_RETRYING:
            raise RewardError(f"The judge at {self.url} answered {cause}. Check its url, model and key.") from None
        return cause

    def _post(self, body: dict[str, Any]) -> str:
        headers = {"Content-Type": "application/json", "User-Agent": "mmrl"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        deadline = time.monotonic() + self.timeout
        reply = bytearray()
        request = Request(self.url, json.dumps(body).encode(), headers)
        with build_opener(_NoRedirects).open(request, timeout=self.timeout) as response:
            # The socket's limit is for each read, and some servers send blank lines for as long as they are busy.
            while piece := response.read1(2**16):
                reply += piece
                if time.monotonic() > deadline or len(reply) > _LARGEST_REPLY:
                    raise TimeoutError("the reply did not end")
        try:
            text = json.loads(reply)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise NoReply("a reply that is no chat completion") from None
        return text if isinstance(text, str) else ""

    def without_key(self, text: str) -> str:
        """Text from the server, which may repeat the key that it was sent."""
        return text.replace(self._key, "[key]") if self._key else text
