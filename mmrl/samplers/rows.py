"""From lists of sampled ids to ``Rollouts``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmrl.policy.policy import ENTROPY, LOGP, Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.turns import Turn
from mmrl.utils.errors import MMRLError


def require_finite(finite: bool) -> None:
    """Stop unless the sampled log-probs were finite."""
    if not finite:
        raise MMRLError("The model's logits are NaN or infinite. If it was training, lower --model.learning_rate.")


def padded(rows: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


def rollouts_of(
    policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, rows: Sequence[Turn], **fields: Any
) -> Rollouts:
    """Whole completions, on the policy's device. Unless ``fields`` say otherwise, each prompt has a group in turn."""
    ids, ends = [row.ids for row in rows], policy.vocabulary.eos_ids.tolist()
    logp, entropies = padded([row.logp for row in rows], torch.float32), [row.entropy for row in rows]
    require_finite(bool(logp.isfinite().all()))
    usual: dict[str, Any] = {
        "group": torch.arange(len(prompts)).repeat_interleave(sampling.group_size),
        "truncated": torch.tensor([row[-1] not in ends for row in ids]),
        # Only the policy itself gives entropies, and so only then are the log-probs the trainer's.
        "signals": {} if None in entropies else {ENTROPY: padded(entropies, torch.float32), LOGP: logp.clone()},
    }
    return Rollouts(
        prompts=list(prompts),
        completion_ids=padded(ids, torch.long),
        completion_mask=padded([[True] * len(row) for row in ids], torch.bool),
        texts=policy.adapter.tokenizer.batch_decode(ids, skip_special_tokens=True),
        sampling=sampling,
        sampler_logp=logp,
        old_logp=logp.clone(),
        **(usual | fields),
    ).to(policy.device)
