"""vLLM as a separate ``vllm serve`` process."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from copy import copy
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mmrl.policy.policy import Policy
from mmrl.samplers.base import SamplerRun
from mmrl.samplers.vllm.base import Engine, Reply, Request, VLLMBase, check_loaded, sending
from mmrl.samplers.vllm.client import GENERATE, MOST_CONNECTIONS, Client, request_body
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import MMRLError, brief, require

_FILE_BYTES = 2**30
_POLL_SECONDS = 0.02

T = TypeVar("T")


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
        self._client = Client(url, timeout, "--model.sampler.url and --model.sampler.timeout")
        require(0 < timeout < 1e6, f"The sampler's timeout must be a positive number of seconds, got {timeout}.")
        self.url = self._client.url
        self.weights_dir = weights_dir
        self.timeout = timeout
        self._background: list[Future[Any]] = []
        self._names: WeakKeyDictionary[Policy, str] = WeakKeyDictionary()

    def check(self, module: SamplerRun) -> None:
        super().check(module)
        with module.ranks.together():
            self._describe(module.preparer.adapter.config)
            self._client.post(GENERATE, {"token_ids": [0], "sampling_params": {"max_tokens": 1}})
            if module.ranks.rank == 0:
                with self._folder():
                    pass

    def _describe(self, config: Any) -> dict[str, Any]:
        engine = self._client.describe(config)
        require(not engine["quantization"], f"The vLLM server at {self.url} is quantised. Serve the model as it is.")
        self._check_truncation(engine)
        return engine

    @contextmanager
    def serving(self, policy: Policy, ranks: Ranks) -> Iterator[None]:
        wait(self._background)  # on every rank, before the next exchange lets rank 0 replace the weights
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

    def in_background(self, work: Callable[[Self], T]) -> Future[T]:
        """While serving, start work that may outlast that. The server keeps its weights until the work is done."""
        pool = ThreadPoolExecutor(1)
        self._background = [pool.submit(work, copy(self))]
        pool.shutdown(wait=False)
        return self._background[0]

    def close(self) -> None:
        wait(self._background)
        self._background = []

    def _send(self, weights: Iterable[tuple[str, Tensor]], stamp: str) -> None:
        with self._folder() as folder:
            for number, part in enumerate(_in_files(weights)):
                save_file(part, Path(folder) / f"{number:05}.safetensors")
            check_loaded(self._client.call("mmrl_load", folder, stamp))
        self._client.post("/reset_mm_cache")
        self._client.post("/reset_encoder_cache")
        if not self._client.post("/reset_prefix_cache", field="success"):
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
        with self._queue() as engine:
            pending: list[Any] = [engine.submit(request) for request in requests]
            return [_reply(each.result()) for each in pending]

    @contextmanager
    def _queue(self) -> Iterator[Engine]:
        pool, pending = ThreadPoolExecutor(MOST_CONNECTIONS), set[Future[Any]]()

        def submit(request: Request) -> Future[Any]:
            pending.add(future := pool.submit(self._client.post, GENERATE, request_body(request)))
            return future

        def finished() -> dict[Future[Any], Reply]:
            done = wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done
            pending.difference_update(done)
            return {each: _reply(each.result()) for each in done}

        try:
            yield Engine(submit, finished)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        assert self._engine is not None
        if self._client.call("mmrl_describe")[0]["stamp"] != self._engine["stamp"]:
            raise MMRLError(
                f"The weights of the vLLM server at {self.url} changed as it sampled, so it was restarted or another "
                "run uses it. Give each run a server of its own, and resume."
            )


def _in_files(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    for name, values in weights:
        part[name] = values.cpu().contiguous()
        if sum(each.nbytes for each in part.values()) >= _FILE_BYTES:
            yield part
            part = {}
    if part:
        yield part


def _reply(reply: dict[str, Any]) -> Reply:
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    completions = [
        (choice["token_ids"] or [], [each["logprob"] for each in (choice["logprobs"] or {}).get("content") or []])
        for choice in choices
    ]
    routed = [np.load(BytesIO(b64decode(text))) if (text := each.get("routed_experts")) else None for each in choices]
    return Reply(reply["prompt_token_ids"], completions, routed)
