"""Rollouts and completions made from text."""

from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl import Rollouts
from mmrl.rewards.scoring import RewardSet
from tests.helpers import bare_prompt, sample
from tests.tiny import byte_tokenizer

BYTES = byte_tokenizer(["<mark>"])


def record(answer="1", question="?", **columns):
    return replace(sample(question, answer=answer), columns=columns)


def rollouts_of(texts, samples=None, group=None, tokenizer=BYTES):
    """Each text with an EOS token. All belong to one record, or each to its own."""
    samples = samples or [record()]
    group = group or (range(len(texts)) if len(samples) > 1 else [0] * len(texts))
    ids = [torch.tensor([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]) for text in texts]
    return Rollouts(
        prompts=[replace(bare_prompt(), sample=each) for each in samples],
        group=torch.tensor(list(group)),
        completion_ids=pad_sequence(ids, batch_first=True),
        completion_mask=pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in ids], batch_first=True),
        texts=tokenizer.batch_decode(ids, skip_special_tokens=True),
    )


def run(reward, rollouts, tokenizer=BYTES):
    """The scored rollouts, and what was counted."""
    rewards = RewardSet(reward if isinstance(reward, list) else [reward])
    try:
        rewards(rollouts, tokenizer)
        return rollouts, rewards.take_counts()
    finally:
        rewards.close()
