"""vLLM as a separate ``vllm serve`` process."""

import json
from base64 import b64decode
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request as HTTPRequest
from urllib.request import urlopen
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mmrl.policy.policy import Policy
from mmrl.samplers.base import SamplerRun
from mmrl.samplers.vllm.base import Reply, Request, VLLMBase, check_loaded, sending
from mmrl.samplers.vllm.media import by_modality
from mmrl.samplers.vllm.worker import model_kind
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import MMRLError, brief, require

_GENERATE = "/inference/v1/generate"
_FILE_BYTES = 2**30
_MOST_CONNECTIONS = 256
_HOW_TO_START = (
    "Start it as `VLLM_SERVER_DEV_MODE=1 VLLM_HTTP_MAX_REQUEST_BODY_SIZE=0 vllm serve MODEL --enable-scale-out "
    "--worker-extension-cls mmrl.samplers.VLLMWorker --logprobs-mode processed_logprobs --no-mm-device-do-normalize`"
)


class VLLMServerSampler(VLLMBase):
    """Samples from a ``vllm serve`` process on other GPUs, and replaces its weights through a shared folder.

    Args:
        url: The server's address, such as http://node7:8000. It must serve this run alone.
        weights_dir: A folder that rank 0 and the server see at the same path. Default: the system's temporary folder.
        timeout: The seconds to wait for one prompt's completions, or for the weights to load.
        top_k: Sample from this many of the likeliest tokens. 0 is off.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. 1 is off.
        replay_routing: For a mixture of experts, train each token through the experts that it was sampled with. Start
            the server with --enable-return-routed-experts.
    """

    def __init__(
        self,
        url: str,
        weights_dir: str | None = None,
        timeout: float = 1800.0,
        top_k: int = 0,
        top_p: float = 1.0,
        replay_routing: bool = False,
    ) -> None:
        super().__init__(top_k, top_p, replay_routing)
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        require(
            usable and "@" not in parts.netloc and not parts.query and not parts.fragment,
            "The vLLM server's url must look like http://HOST:PORT, with no password or query.",
        )
        require(0 < timeout < 1e6, f"The sampler's timeout must be a positive number of seconds, got {timeout}.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.weights_dir = weights_dir
        self.timeout = timeout
        self._names: WeakKeyDictionary[Policy, str] = WeakKeyDictionary()

    def check(self, module: SamplerRun) -> None:
        super().check(module)
        with module.ranks.together():
            self._describe(module.preparer.adapter.config)
            self._post(_GENERATE, {"token_ids": [0], "sampling_params": {"max_tokens": 1}})
            if module.ranks.rank == 0:
                with self._folder():
                    pass

    def _describe(self, config: Any) -> dict[str, Any]:
        from vllm import __version__

        engine, kind = self._call("mmrl_describe")[0], model_kind(config)
        for holds, problem in [
            (engine["kind"] == kind, f"runs {engine['model']}, which is not a {kind}"),
            (engine["logprobs_mode"] == "processed_logprobs", "gives log-probabilities from before the temperature"),
            (not engine["normalises"], "would normalise the pixels a second time"),
        ]:
            require(holds, f"The vLLM server at {self.url} {problem}. {_HOW_TO_START}.")
        require(not engine["quantization"], f"The vLLM server at {self.url} is quantised. Serve the model as it is.")
        require(
            engine["version"].partition("+")[0] == __version__.partition("+")[0],
            f"The server at {self.url} runs vLLM {engine['version']} and the trainer has {__version__}. "
            "Install the same release for both.",
        )
        self._check_truncation(engine)
        return engine

    @contextmanager
    def serving(self, policy: Policy, ranks: Ranks) -> Iterator[None]:
        # The server is asked which weights it has, so one that was restarted gets them again.
        stamp = ranks.gather(f"{self._names.setdefault(policy, uuid4().hex)} {policy.version}")[0]
        with ranks.together():
            engine = ranks.gather(self._describe(policy.adapter.config) if ranks.rank == 0 else {})[0]
        if engine["stamp"] != stamp:
            with sending(policy, ranks, engine["dtype"]) as weights:
                if ranks.rank == 0:
                    self._send(weights, stamp)
        self._engine = engine | {"stamp": stamp}
        try:
            yield
        finally:
            self._engine = None

    def _send(self, weights: Iterable[tuple[str, Tensor]], stamp: str) -> None:
        with self._folder() as folder:
            for number, part in enumerate(_in_files(weights)):
                save_file(part, Path(folder) / f"{number:05}.safetensors")
            check_loaded(self._call("mmrl_load", folder, stamp))
        self._post("/reset_mm_cache")
        self._post("/reset_encoder_cache")
        if not self._post("/reset_prefix_cache", field="success"):
            raise MMRLError(f"The vLLM server at {self.url} could not clear its prefix cache. Stop its other clients.")

    @contextmanager
    def _folder(self) -> Iterator[str]:
        try:
            if self.weights_dir:
                Path(self.weights_dir).mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix="mmrl-weights-", dir=self.weights_dir, ignore_cleanup_errors=True) as folder:
                yield str(Path(folder).absolute())
        except (OSError, SafetensorError) as error:
            raise MMRLError(
                f"Cannot write the weights for the vLLM server ({brief(error)}). "
                "Set --model.sampler.weights_dir to a folder with room for the model."
            ) from error

    def _generate(self, requests: Iterator[Request]) -> list[Reply]:
        pool = ThreadPoolExecutor(_MOST_CONNECTIONS)
        try:
            # Bodies are made on this thread, since vLLM's encoder is not safe to share.
            pending = [pool.submit(self._post, _GENERATE, _body(request)) for request in requests]
            replies = [_reply(each.result()) for each in pending]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        assert self._engine is not None
        if self._call("mmrl_describe")[0]["stamp"] != self._engine["stamp"]:
            raise MMRLError(
                f"The weights of the vLLM server at {self.url} changed as it sampled, so it was restarted or another "
                "run uses it. Give each run a server of its own, and resume."
            )
        return replies

    def _call(self, method: str, *arguments: str) -> list[dict[str, Any]]:
        """What each of the server's workers returns."""
        return self._post("/collective_rpc", {"method": method, "args": arguments}, "results")

    def _post(self, path: str, body: dict[str, Any] | None = None, field: str | None = None) -> Any:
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
                f"--model.sampler.url and --model.sampler.timeout, and that it is up. {_HOW_TO_START}."
            ) from error


def _in_files(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    for name, values in weights:
        part[name] = values.cpu().contiguous()
        if sum(each.nbytes for each in part.values()) >= _FILE_BYTES:
            yield part
            part = {}
    if part:
        yield part


def _body(request: Request) -> dict[str, Any]:
    from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item

    body = {"token_ids": request.ids, "sampling_params": request.settings, "return_token_ids": True}
    if kinds := by_modality(request.items).items():
        body["features"] = {
            "mm_hashes": {kind: [item.key for item in items] for kind, items in kinds},
            "mm_placeholders": {
                kind: [{"offset": item.offset, "length": item.length} for item in items] for kind, items in kinds
            },
            "kwargs_data": {kind: [encode_mm_kwargs_item(item.for_vllm()) for item in items] for kind, items in kinds},
        }
    return body


def _reply(reply: dict[str, Any]) -> Reply:
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    completions = [
        (choice["token_ids"] or [], [each["logprob"] for each in (choice["logprobs"] or {}).get("content") or []])
        for choice in choices
    ]
    routed = [np.load(BytesIO(b64decode(text))) if (text := each.get("routed_experts")) else None for each in choices]
    return Reply(reply["prompt_token_ids"], completions, routed)
