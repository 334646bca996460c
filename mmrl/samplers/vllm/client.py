"""Requests to a ``vllm serve`` process."""

import json
from http.client import HTTPException
from threading import Lock
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request as HTTPRequest
from urllib.request import urlopen

from mmrl.samplers.vllm.base import Request
from mmrl.samplers.vllm.media import by_modality
from mmrl.samplers.vllm.worker import model_kind
from mmrl.utils.errors import MMRLError, brief, require

GENERATE = "/inference/v1/generate"
MOST_CONNECTIONS = 256
_ENCODER = Lock()  # threads cannot share vLLM's
_HOW_TO_START = (
    "Start it as `VLLM_SERVER_DEV_MODE=1 VLLM_HTTP_MAX_REQUEST_BODY_SIZE=0 vllm serve MODEL --enable-scale-out "
    "--worker-extension-cls mmrl.samplers.VLLMWorker --logprobs-mode processed_logprobs --no-mm-device-do-normalize`"
)


class Client:
    """``options`` names the settings to check if the server does not answer."""

    def __init__(self, url: str, timeout: float, options: str) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        require(
            usable and "@" not in parts.netloc and not parts.query and not parts.fragment,
            "The vLLM server's url must look like http://HOST:PORT, with no password or query.",
        )
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self.options = options

    def describe(self, config: Any) -> dict[str, Any]:
        """What the server says of itself. Raises unless it runs this kind of model as the trainer does."""
        from vllm import __version__

        engine, kind = self.call("mmrl_describe")[0], model_kind(config)
        for holds, problem in [
            (engine["kind"] == kind, f"runs {engine['model']}, which is not a {kind}"),
            (engine["logprobs_mode"] == "processed_logprobs", "gives log-probabilities from before the temperature"),
            (not engine["normalises"], "would normalise the pixels a second time"),
        ]:
            require(holds, f"The vLLM server at {self.url} {problem}. {_HOW_TO_START}.")
        require(
            engine["version"].partition("+")[0] == __version__.partition("+")[0],
            f"The server at {self.url} runs vLLM {engine['version']} and the trainer has {__version__}. "
            "Install the same release for both.",
        )
        return engine

    def call(self, method: str, *arguments: str) -> list[dict[str, Any]]:
        """What each of the server's workers returns."""
        return self.post("/collective_rpc", {"method": method, "args": arguments}, "results")

    def post(self, path: str, body: dict[str, Any] | None = None, field: str | None = None) -> Any:
        """The reply, or one field of it."""
        request = HTTPRequest(self.url + path, json.dumps(body or {}).encode(), {"Content-Type": "application/json"})
        try:
            with urlopen(request, timeout=self.timeout) as response:
                reply = json.loads(response.read() or "null")
            return reply[field] if field else reply
        except HTTPError as error:
            with error:
                said = " ".join(error.read(600).decode(errors="replace").split())
            advice = "" if error.code == 400 else f" {_HOW_TO_START}, without --api-key."
            raise MMRLError(f"The vLLM server at {self.url} rejected {path} ({error.code}: {said}).{advice}") from error
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            raise MMRLError(
                f"The vLLM server at {self.url} gave no usable reply to {path} ({brief(error)}). Check "
                f"{self.options}, and that it is up. {_HOW_TO_START}."
            ) from error


def request_body(request: Request) -> dict[str, Any]:
    """For ``GENERATE``."""
    body = {"token_ids": request.ids, "sampling_params": request.settings, "return_token_ids": True}
    if kinds := by_modality(request.items).items():
        from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item

        with _ENCODER:
            body["features"] = {
                "mm_hashes": {kind: [item.key for item in items] for kind, items in kinds},
                "mm_placeholders": {
                    kind: [{"offset": item.offset, "length": item.length} for item in items] for kind, items in kinds
                },
                "kwargs_data": {kind: [encode_mm_kwargs_item(each.for_vllm()) for each in own] for kind, own in kinds},
            }
    return body
