"""A teacher behind ``vllm serve``, which scores each completion as the end of a prompt."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.vllm.base import INSTALL, Request, is_installed
from mmrl.samplers.vllm.client import GENERATE, MOST_CONNECTIONS, Client, request_body
from mmrl.samplers.vllm.media import media_items
from mmrl.samplers.vllm.models import obstacle
from mmrl.signals.teacher import TeacherDistribution
from mmrl.teachers.alignment import Alignment
from mmrl.teachers.passes import Kept
from mmrl.utils.errors import MMRLError, require

_TIMEOUT = 1800.0
_LOAD_IT = "or take the teacher's url out"


class ServedTeacher:
    """It gives the sampled tokens' log-probs and its top k, at temperature 1 and with nothing banned."""

    def __init__(self, url: str, adapter: Adapter, alignment: Alignment, wanted: TeacherDistribution | None) -> None:
        require(
            wanted is None or bool(wanted.top_k),
            "A teacher behind a server gives its likeliest tokens, and not its whole distribution. Use "
            f"--model.method sampled or a TeacherDivergence on the teacher's top_k, {_LOAD_IT}.",
        )
        self.client = Client(url, _TIMEOUT, "the teacher's url")
        self.adapter = adapter
        self.top_k = (wanted and wanted.top_k) or 0
        ours, theirs = alignment.ends
        self._swapped = {ours: theirs, theirs: ours}
        self._width = alignment.width
        self._engine: dict[str, Any] = {}

    def check(self, sampling: Sampling) -> int:
        """Raise unless the server runs the teacher as the trainer would. Returns its context length."""
        reason = obstacle(self.adapter)
        require(reason is None, f"{reason}, {_LOAD_IT}.")
        require(
            (sampling.temperature, sampling.min_new_tokens) == (1, 0),
            "vLLM scores given tokens at temperature 1 and bans none. Set --model.temperature 1 and "
            f"--model.min_new_tokens 0, {_LOAD_IT}.",
        )
        require(is_installed(), f"vLLM is not installed. Run {INSTALL}, {_LOAD_IT}.")
        self._engine = self.client.describe(self.adapter.config)
        require(
            self._engine["stamp"] is None,
            f"A sampler has replaced the weights of the vLLM server at {self.client.url}. Give the teacher its own.",
        )
        self.client.post(GENERATE, {"token_ids": [0, 0], "sampling_params": self._settings(1)})
        return self._engine["max_model_len"] - 1  # it has to generate a token

    def _settings(self, prompt_tokens: int) -> dict[str, Any]:
        # From that position on, so that a group's prompt comes from the server's prefix cache.
        scored = {"prompt_logprobs": self.top_k, "prompt_logprob_start": prompt_tokens - 1}
        return scored | {"skip_reading_prefix_cache": False, "max_tokens": 1, "detokenize": False}

    def read(self, part: Rollouts) -> tuple[Float[Tensor, "token"], Kept]:
        """As ``Scorer.read``."""
        require(not any(part.inserts), f"A teacher behind a server scores one turn. Use records of one, {_LOAD_IT}.")
        dtype, rows = getattr(torch, self._engine["dtype"]), []
        with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
            for index, ids, length in zip(
                *(c.tolist() for c in (part.group, part.completion_ids, part.lengths)), strict=True
            ):
                prompt, own = part.prompts[index], [self._swapped.get(token, token) for token in ids[:length]]
                items = media_items(self.adapter, prompt, dtype) if prompt.media else []  # type: ignore[arg-type]
                body = request_body(Request([*prompt.ids.tolist(), *own], items, self._settings(len(prompt))))
                rows.append((prompt, own, pool.submit(self.client.post, GENERATE, body, "prompt_logprobs")))
        values: list[list[float]] = []
        for prompt, own, reply in rows:
            scored = (reply.result() or [])[len(prompt) :]
            if len(scored) != len(own) or any(str(t) not in (each or ()) for t, each in zip(own, scored, strict=True)):
                raise MMRLError(f"{prompt.sample.where}: the teacher's server scored other tokens than it was sent.")
            values += map(self._values, own, scored)
        found = torch.tensor(values, dtype=torch.float32)
        return found[:, 0].to(part.group.device), found[:, 1:]

    def _values(self, token: int, scored: dict[str, dict[str, float]]) -> list[float]:
        top = sorted(((each["logprob"], int(index)) for index, each in scored.items()), reverse=True)[: self.top_k]
        ids = [min(self._swapped.get(index, index), self._width - 1) for _, index in top]
        return [scored[str(token)]["logprob"], *(logp for logp, _ in top), *ids]
