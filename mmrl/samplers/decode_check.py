"""Decides whether to compile and capture decoding on a GPU, by comparing each with the plain path."""

from functools import partial

import torch

from mmrl.policy.paths.base import Group
from mmrl.policy.paths.plain import PlainPath
from mmrl.policy.policy import LOGP, Policy
from mmrl.policy.speedups.compiling import any_size
from mmrl.policy.speedups.graphs import without_syncs
from mmrl.records.rollouts import Sampling
from mmrl.records.sample import Sample
from mmrl.samplers.decode_batch import Choice, DecodeBatch

_QUESTIONS = ["Tell a story.", "Name some things that one may see on a walk by the sea, in any order."]
_SAMPLING = Sampling(group_size=4, max_new_tokens=12, min_new_tokens=12)
# The mean gap in log-prob that rounding explains. A stale position or key costs whole nats.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}


def fastest_way(policy: Policy, choose: Choice, replayable: bool) -> tuple[bool, bool]:
    """Whether to compile the decoder layers, and whether to replay steps as CUDA graphs. Logs the choice."""
    compiled = replayed = False
    if policy.device.type == "cuda" and policy.path.shares_prefix and policy.layers_gathered:
        dtype, gap = policy.compute_dtype, partial(decoding_gap, policy, choose)
        compiled = policy.kernels.allow("compile", dtype, partial(gap, True, False), _TOLERANCE[dtype])
        if replayable:
            replayed = policy.kernels.allow("cuda_graphs", dtype, partial(gap, compiled, True), _TOLERANCE[dtype])
    steps = "replayed as CUDA graphs" if replayed else "without CUDA graphs"
    policy.kernels.log_once(f"Native sampling: {'compiled' if compiled else 'eager'} decoder layers, {steps}.")
    return compiled, replayed


def decoding_gap(policy: Policy, choose: Choice, compiled: bool, replayed: bool) -> float:
    """The mean gap between the log-probs of a few sampled tokens and those of the model's own forward."""
    chats = [[{"role": "user", "content": [{"type": "text", "text": question}]}] for question in _QUESTIONS]
    prompts = [policy.adapter.prepare(Sample(chat), []) for chat in chats]
    if replayed:
        # A host sync must fail before capture: a failed capture can break torch's allocator.
        trial = DecodeBatch(policy, prompts, _SAMPLING, choose, compiled=compiled)
        with any_size(), without_syncs():
            trial.step()
    found = DecodeBatch(policy, prompts, _SAMPLING, choose, compiled=compiled, replayed=replayed).run()
    ids, logp = (found[name][_SAMPLING.group_size - 1 :: _SAMPLING.group_size] for name in ("ids", LOGP))
    groups = [Group(prompt, [row]) for prompt, row in zip(prompts, ids.cpu(), strict=True)]
    logits, _ = PlainPath(policy.model, policy.adapter).states(groups, similarity=False)
    expected = policy.vocabulary(logits, torch.zeros_like(ids, dtype=torch.bool).flatten(), _SAMPLING.temperature)
    return float((expected.gather(1, ids.reshape(-1, 1)).flatten() - logp.flatten()).abs().mean())
