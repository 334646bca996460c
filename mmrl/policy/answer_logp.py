"""Scores a given answer in the place of each sampled one, after the sampled reasoning."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmrl.policy.adapters import Adapter
from mmrl.policy.policy import Policy
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.rewards.extract import split_reasoning
from mmrl.utils.decoding import decode
from mmrl.utils.token_offsets import token_ends


def answer_logp(
    policy: Policy, rollouts: Rollouts, answers: Sequence[Sequence[str]], lead: str
) -> tuple[Float[Tensor, "batch"], Bool[Tensor, "batch"]]:
    """The mean log-prob of the likeliest answer, and whether the reasoning's end was found. If not, none is read.

    Args:
        policy: It makes one pass, at temperature 1.
        rollouts: Of an episode, the last turn is cut.
        answers: For each prompt. With none, its completions get 0.
        lead: The text between the reasoning and the answer.
    """
    adapter, device = policy.adapter, rollouts.group.device
    rows, sequences, starts, inserts, marked = [], [], [], [], []
    columns = (rollouts.group, rollouts.completion_ids, rollouts.lengths)
    for row, (group, ids, length) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        earlier = episode.last_turn_start if (episode := rollouts.episodes[row]) else 0
        reasoning, rest = cut_reasoning(adapter.tokenizer, ids[earlier:length], lead)
        marked.append(rest is not None)
        kept, text = ids[:earlier] + reasoning, (rest or "") + lead
        for answer in answers[group]:
            ahead, whole = _encode(adapter, text), _encode(adapter, text + answer)
            if whole:
                rows.append(row)
                sequences.append(torch.tensor(kept + whole))
                starts.append(len(kept) + len(os.path.commonprefix([ahead, whole[:-1]])))  # noqa: RUF071 (ids)
                inserts.append(tuple(each for each in rollouts.inserts[row] if each.at <= earlier))
    scores = torch.zeros_like(rollouts.reward)
    if rows:
        index, padded = torch.tensor(rows, device=device), pad_sequence(sequences, batch_first=True).to(device)
        places = torch.arange(padded.shape[1], device=device)
        mask = places < index.new_tensor([len(each) for each in sequences])[:, None]
        answered = Rollouts(
            prompts=rollouts.prompts,
            group=rollouts.group[index],
            completion_ids=padded,
            completion_mask=mask,
            sampling=Sampling(recorded=True),
            inserts=inserts,
        )
        own = mask & (places >= index.new_tensor(starts)[:, None])
        means = policy.measure(answered).logp.where(own, 0).sum(dim=1) / own.sum(dim=1)
        scores = scores.scatter_reduce(0, index, means, "amax", include_self=False)
    return scores, torch.tensor(marked, dtype=torch.bool, device=device)


def cut_reasoning(tokenizer: Any, ids: list[int], lead: str) -> tuple[list[int], str | None]:
    """Its whole tokens, since one may reach into the answer, and the rest as text. That is None if it has no end."""
    text = decode(tokenizer, ids)
    if (split := split_reasoning(text, lead)) is None:
        return [], None
    reasoning, closing = split
    reasoning = reasoning.rstrip() if lead[:1].isspace() and not closing else reasoning
    ends = [0, *token_ends(tokenizer, ids, text)]
    end = ends[bisect_right(ends, len(reasoning)) - 1]
    return ids[: ends.index(end)], reasoning[end:] + closing


def _encode(adapter: Adapter, text: str) -> list[int]:
    """After an end token, since by itself it might gain a leading space."""
    for token in adapter.control_tokens:
        text = text.replace(token, "")
    ids = adapter.tokenizer.encode(adapter.tokenizer.eos_token + text, add_special_tokens=False)
    return ids[ids.index(adapter.tokenizer.eos_token_id) + 1 :]
