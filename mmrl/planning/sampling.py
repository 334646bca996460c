"""Samplers for the simulated GPU. Each does what it can of the real one's work, and returns dummy completions."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from transformers import Cache

from mmrl.planning.repeats import Repeats
from mmrl.planning.workload import Workload
from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers import NativeSampler, Sampler, VLLMSampler, VLLMServerSampler
from mmrl.samplers.decode_batch import DecodeBatch
from mmrl.samplers.vllm.base import sending
from mmrl.samplers.vllm.shared import engine_dtype
from mmrl.scaling.ranks import Ranks


def stand_in(sampler: Sampler, workload: Workload, repeats: Repeats, capacity: int) -> Sampler:
    """What takes a sampler's place, on a GPU of so many bytes."""
    if isinstance(sampler, NativeSampler):
        return _Native(workload, sampler, repeats)
    if isinstance(sampler, VLLMSampler):
        return _Engine(workload, sampler, int(sampler.gpu_memory_utilization * capacity))
    return _Engine(workload, None, 0) if isinstance(sampler, VLLMServerSampler) else _Dummy(workload)


def engine_weights(policy: Policy, sampler: VLLMSampler, precision: str) -> int:
    """The bytes of weights that vLLM holds on each GPU."""
    count = sum(weight.numel() for name, weight in policy.named_parameters() if ".lora_" not in name)
    return count * getattr(torch, engine_dtype(precision)).itemsize // sampler.tensor_parallel_size


class _Dummy(Sampler):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def serving(self, policy: Policy, ranks: Ranks) -> AbstractContextManager[None]:
        return nullcontext()

    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        return self.workload.completions(policy, prompts, sampling)


class _Engine(_Dummy):
    """Gathers the weights as for vLLM. An engine on the same GPU is a block of memory, of the size that it is given."""

    def __init__(self, workload: Workload, shared: VLLMSampler | None, share: int) -> None:
        super().__init__(workload)
        self.shared = shared
        self.share = share

    def check(self, module: Any) -> None:
        self.precision = module.trainer.precision
        if self.shared:
            self.shared._check_parallelism(module)

    @contextmanager
    def serving(self, policy: Policy, ranks: Ranks) -> Iterator[None]:
        weights = engine_weights(policy, self.shared, self.precision) if self.shared else 0
        engine = [_block(weights)]  # it wakes these first, and its cache once they are filled
        with torch.no_grad(), sending(policy, ranks, engine_dtype(self.precision)) as sent:
            deque(sent, maxlen=0)
        engine.append(_block(max(0, self.share - weights)))
        yield


def _block(size: int) -> torch.Tensor:
    return torch.empty(size // 4, dtype=torch.float32)


class _Native(_Dummy):
    """Runs each decode batch's prefill and first decode step, and counts that step's cost for each later one."""

    def __init__(self, workload: Workload, sampler: NativeSampler, repeats: Repeats) -> None:
        super().__init__(workload)
        self.sampler = sampler
        self.repeats = repeats

    def check(self, module: Any) -> None:
        self.sampler.check(module)

    def serving(self, policy: Policy, ranks: Ranks) -> AbstractContextManager[None]:
        return self.sampler.serving(policy, ranks)

    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        real_step, lengths = DecodeBatch.step, WeakKeyDictionary[DecodeBatch, int]()
        length = self.workload.answer_tokens or sampling.max_new_tokens

        def step(batch: DecodeBatch) -> None:
            lengths[batch] = lengths.get(batch, 1) + 1
            cache, half = getattr(batch.decoder, "cache", None), length // 2 + 2
            # transformers' cache grows. A step with all of it stands for the later half, so that the mean is right.
            grown = isinstance(cache, Cache) and lengths[batch] >= half
            if grown and lengths[batch] == half:
                with self.repeats.ledger.apart():
                    _grow(cache, length - 3)
            key = ("token", len(batch.completions), sampling.temperature, grown)
            self.repeats.once(key, lambda: real_step(batch))
            if lengths[batch] in (2, length):  # a completion runs to its length, whatever was sampled
                with self.repeats.ledger.apart():
                    batch.feeding.fill_(lengths[batch] < length)

        with patch.object(DecodeBatch, "step", step):
            sampled = self.sampler(policy, prompts, sampling, signals)
        with self.repeats.ledger.apart():
            completions = super().__call__(policy, prompts, sampling)
            completions.signals = {name: torch.zeros_like(completions.old_logp) for name in sampled.signals}
        return completions


def _grow(cache: Any, tokens: int) -> None:
    """Add so many tokens to each layer that has keys and values."""
    for layer in cache.layers:
        if (keys := getattr(layer, "keys", None)) is not None:
            count = min(tokens, getattr(layer, "sliding_window", tokens))
            layer.update(*(each.new_empty(*each.shape[:2], count, each.shape[3]) for each in (keys, layer.values)))
