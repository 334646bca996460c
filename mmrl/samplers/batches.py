"""Batches for a decoder that takes the native sampler's place."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.native import NativeSampler, _decoding


def decode_batches(
    sampler: NativeSampler, models: Sequence[Policy], prompts: Sequence[Prompt], sampling: Sampling
) -> Iterator[Sequence[Prompt]]:
    """The prompts, in batches that all these models can decode at once."""
    with ExitStack() as ready:
        for model in models:
            ready.enter_context(_decoding(model))
        size = max(1, min(sampler._prompts_per_batch(model, prompts, sampling) for model in models) // len(models))
        yield from (prompts[start : start + size] for start in range(0, len(prompts), size))
