"""What the two vLLM samplers share: the checks, the sampling settings and the reading of outputs."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmrl.policy.adapters import FamilyAdapter
from mmrl.policy.loading import is_untied
from mmrl.policy.lora import merged_weights
from mmrl.policy.policy import Policy
from mmrl.policy.vocabulary import control_tokens
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.base import Sampler, SamplerRun
from mmrl.samplers.routes import check_replay, store_reported
from mmrl.samplers.rows import require_finite, rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.samplers.vllm.media import Item, media_items
from mmrl.samplers.vllm.models import as_vllm_reads, obstacle
from mmrl.samplers.vllm.turns import Completions, QueuedTurns
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import ConfigError, MMRLError, RecordError, require
from mmrl.utils.seeds import derive_seed

# vLLM's limits.
_COLDEST, _HOTTEST = 0.01, 2.0
_LOWEST_BIAS = -100.0
_MOST_BIASED_IDS = 1024
_NO_LOGP = -9999.0  # what its server sends for one that is not finite

INSTALL = "`pip install '.[vllm]'` in mmrl's folder"
_USE_NATIVE = "or set --model.sampler native"


@dataclass
class Request:
    """One prompt, with the arguments of its ``SamplingParams``."""

    ids: list[int]
    items: list[Item]
    settings: dict[str, Any]


@dataclass
class Reply:
    """The ids that vLLM read, and for each completion its ids and their log-probs, and any routed experts."""

    prompt_ids: list[int]
    completions: list[tuple[list[int], list[float]]]
    routed_experts: list[Any] = field(default_factory=list)


class Engine(NamedTuple):
    """``submit`` names a request. ``finished`` works or waits for a short while, and gives any replies by name."""

    submit: Callable[[Request], Hashable]
    finished: Callable[[], Mapping[Any, Reply]]


class VLLMBase(Sampler):
    """Turns prompts into requests, and replies into rollouts. A subclass carries them to an engine and back."""

    _engine: dict[str, Any] | None = None  # what the worker says of itself, while it is serving

    def __init__(self, top_k: int, top_p: float, replay_routing: bool = False) -> None:
        require(top_k >= 0, f"top_k must be 0 (off) or more, got {top_k}.")
        require(0 < top_p <= 1, f"top_p must be above 0 and at most 1 (off), got {top_p}.")
        self.top_k = top_k
        self.top_p = top_p
        self.replay_routing = replay_routing

    @abstractmethod
    def _generate(self, requests: Iterator[Request]) -> list[Reply]:
        """The reply to each request, in order."""

    def check(self, module: SamplerRun) -> None:
        adapter = module.preparer.adapter
        config = adapter.config
        if reason := obstacle(adapter):
            raise ConfigError(f"{reason}, {_USE_NATIVE}.")
        for name, sampling in [("temperature", module.sampling), ("val_temperature", module.val_sampling)]:
            require(
                sampling.temperature == 0 or _COLDEST <= sampling.temperature <= _HOTTEST,
                f"vLLM samples at temperatures from {_COLDEST} to {_HOTTEST}, and {name} is {sampling.temperature}. "
                f"Change it, {_USE_NATIVE}.",
            )
        spare_rows = max(0, config.get_text_config().vocab_size - len(adapter.tokenizer))
        banned = spare_rows + len(control_tokens(adapter.tokenizer, config))
        require(
            banned <= _MOST_BIASED_IDS,
            f"This model has {banned} ids that must never be sampled, and a vLLM request can ban {_MOST_BIASED_IDS}. "
            f"Resize its embeddings to its tokenizer, {_USE_NATIVE}.",
        )
        if self.replay_routing:
            check_replay(config)
        require(is_installed(), f"vLLM is not installed. Run {INSTALL}, {_USE_NATIVE}.")

    def _check_truncation(self, engine: dict[str, Any]) -> None:
        require(
            (self.top_k, self.top_p) == (0, 1) or bool(engine.get("logp_before_truncation")),
            "This vLLM gives log-probabilities from after top_k and top_p, which do not compare with the trainer's. "
            f"Use the release that mmrl's vllm extra installs, with this release of mmrl beside it, {_USE_NATIVE}.",
        )

    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        self._served()
        if not prompts:
            return Rollouts.empty(sampling, policy.device)
        for prompt in prompts:
            self._check_length(prompt, sampling)
        replies = self._generate(self._request(policy, prompt, sampling) for prompt in prompts)
        pairs = zip(prompts, replies, strict=True)
        found = [each for prompt, reply in pairs for each in self._completions(policy, prompt, sampling, reply)]
        return rollouts_of(policy, prompts, sampling, [Turn(*each) for each in found])

    @contextmanager
    def _by_prompt(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[QueuedTurns]:
        with self._queue() as engine:
            turns = QueuedTurns(_Queue(self, policy, engine), prompts, sampling)
            turns.context_length = self._served()["max_model_len"]
            yield turns

    @abstractmethod
    def _queue(self) -> AbstractContextManager[Engine]:
        """The engine, for requests that come one at a time."""

    def _served(self) -> dict[str, Any]:
        if self._engine is None:
            raise MMRLError("vLLM may not have the current weights. Call this within `sampler.serving(policy, ranks)`.")
        return self._engine

    def _check_length(self, prompt: Prompt, sampling: Sampling) -> None:
        self._check_truncation(self._served())
        if len(prompt) + sampling.max_new_tokens > (most := self._served()["max_model_len"]):
            raise RecordError(
                f"{prompt.sample.where}: its {len(prompt)} tokens and {sampling.max_new_tokens} new ones do not fit "
                f"vLLM's max_model_len of {most}. Raise that or vLLM's memory, or set --model.max_prompt_tokens."
            )

    def _settings(self, policy: Policy, prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
        # vLLM adds each completion's number to the seed, which must still fit 63 bits.
        own = {"max_tokens": sampling.max_new_tokens, "seed": derive_seed(sampling.seed, prompt.seed) >> 1}
        return _settings(policy, sampling) | {"top_k": self.top_k, "top_p": self.top_p} | own

    def _request(self, policy: Policy, prompt: Prompt, sampling: Sampling) -> Request:
        assert isinstance(policy.adapter, FamilyAdapter)
        items = media_items(policy.adapter, prompt, getattr(torch, self._served()["dtype"]))
        return Request(prompt.ids.tolist(), items, self._settings(policy, prompt, sampling))

    def _completions(self, policy: Policy, prompt: Prompt, sampling: Sampling, reply: Reply) -> Completions:
        settings = self._settings(policy, prompt, sampling)
        _check_reply(prompt, reply, settings)
        if self.replay_routing:
            store_reported(policy.model, prompt, [ids for ids, _ in reply.completions], reply.routed_experts)
        return reply.completions * (sampling.group_size // settings["n"])


class _Queue:
    """An engine, as ``QueuedTurns`` uses it."""

    def __init__(self, sampler: VLLMBase, policy: Policy, engine: Engine) -> None:
        self.sampler, self.policy, self.engine = sampler, policy, engine
        self.asked: dict[Hashable, tuple[Prompt, Sampling]] = {}

    def submit(self, prompt: Prompt, sampling: Sampling) -> Hashable:
        self.sampler._check_length(prompt, sampling)
        name = self.engine.submit(self.sampler._request(self.policy, prompt, sampling))
        self.asked[name] = prompt, sampling
        return name

    def finished(self) -> dict[Hashable, Completions]:
        replies = self.engine.finished().items()
        return {name: self.sampler._completions(self.policy, *self.asked.pop(name), reply) for name, reply in replies}


def is_installed() -> bool:
    """Whether this process can import vLLM."""
    return find_spec("vllm") is not None


@contextmanager
def sending(policy: Policy, ranks: Ranks, dtype: str) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """The weights in the engine's dtype and form. A rank need not exhaust them. If one rank fails, all do."""
    require(
        not is_untied(policy.model, policy.adapter.config),
        "The adapter that this run starts from trained the LM head apart from the embeddings, which vLLM would tie as "
        "the base's config says. Start from the merged model's own folder, or set --model.sampler native.",
    )
    weights = as_vllm_reads(policy.adapter.config, merged_weights(policy.model, getattr(torch, dtype)))
    with ranks.together():
        try:
            yield weights
        finally:
            deque(weights, maxlen=0)  # the other ranks wait for this one's shards


def check_loaded(results: Sequence[dict[str, Any]]) -> None:
    """Raise the first error that a worker had in loading the weights."""
    for result in results:
        if result["fault"]:
            raise MMRLError(f"vLLM did not load the policy's weights: {result['fault']}.")


def _settings(policy: Policy, sampling: Sampling) -> dict[str, Any]:
    """With top-k and top-p, all that shapes the distribution, so that no default of the model or server applies."""
    return {
        "n": sampling.group_size if sampling.temperature else 1,  # vLLM gives one greedy completion only
        "temperature": sampling.temperature,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "min_tokens": sampling.min_new_tokens,
        "ignore_eos": True,  # only the policy's EOS ids count
        "stop_token_ids": policy.vocabulary.eos_ids.tolist(),
        "logit_bias": dict.fromkeys(policy.vocabulary.banned_ids.tolist(), _LOWEST_BIAS),
        "logprobs": 0,
        "detokenize": False,
    }


def _check_reply(prompt: Prompt, reply: Reply, settings: dict[str, Any]) -> None:
    where = prompt.sample.where
    if reply.prompt_ids != prompt.ids.tolist():
        raise MMRLError(
            f"{where}: vLLM read other prompt ids than the trainer's ({len(reply.prompt_ids)} tokens against "
            f"{len(prompt)}). Use the release of vLLM that mmrl's vllm extra installs, {_USE_NATIVE}."
        )
    whole = [
        ids
        for ids, logp in reply.completions
        if len(ids) == len(logp) > 0 and (len(ids) == settings["max_tokens"] or ids[-1] in settings["stop_token_ids"])
    ]
    if len(whole) != settings["n"]:
        raise MMRLError(f"{where}: vLLM finished {len(whole)} of {settings['n']} completions. Its log has the cause.")
    require_finite(all(math.isfinite(value) and value > _NO_LOGP for _, logp in reply.completions for value in logp))
    if not all(settings["logit_bias"].keys().isdisjoint(ids) for ids in whole):
        raise MMRLError(f"{where}: vLLM sampled a reserved media token. Lower the temperature, {_USE_NATIVE}.")
