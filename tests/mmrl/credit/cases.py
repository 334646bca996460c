"""Rollouts from ragged lists, for cases that are worked by hand."""

import torch

from mmrl.advantages import GroupAdvantage
from tests.helpers import bare_prompt, bare_rollouts


def padded(rows, fill=torch.nan, dtype=torch.float32):
    width = max(map(len, rows)) + 1
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype)


def case(lengths=None, *, advantage=None, reward=None, group=None, ids=None, truncated=None, scores=None, **signals):
    """Signals and scores have NaN in their padding. The advantage is the reward's z-score, or else 1."""
    scores = scores or {}
    settings = {name: signals.pop(name) for name in ("step", "progress", "first_update") if name in signals}
    lengths = lengths or [len(row) for row in ids or next(iter({**signals, **scores}.values()))]
    group = torch.tensor(group or [0] * len(lengths))
    rollouts = bare_rollouts(
        padded([[1] * length for length in lengths], 0),
        group=group,
        prompts=[bare_prompt()] * (int(group.max()) + 1),
        signals={name: padded(rows) for name, rows in signals.items()},
        token_rewards={name: padded(rows) for name, rows in scores.items()},
        **settings,
    )
    if ids:
        rollouts.completion_ids = padded([list(row.encode()) for row in ids], ord("b"), torch.long)
    if truncated:
        rollouts.truncated = torch.tensor(truncated).bool()
    if reward:
        rollouts.reward = rollouts.accuracy = torch.tensor(reward, dtype=torch.float32)
        rollouts.correct = rollouts.reward >= 1
    given = torch.tensor(advantage or [1] * len(lengths), dtype=torch.float32)
    rollouts.set_advantage(GroupAdvantage()(rollouts.reward, group) if reward and not advantage else given)
    return rollouts


def random_case(seed=0, **more):
    """Three groups with completions of every kind: long, one token, empty, right, wrong, tied and unscored."""
    stream = torch.Generator().manual_seed(seed)
    lengths = [9, 1, 14, 0, 6, 6, 11, 3, 8, 5]

    def drawn(scale):
        return [(scale * torch.rand(length, generator=stream)).tolist() for length in lengths]

    return case(
        ids=["".join("ab"[value > 0.7] for value in row) for row in drawn(1)],
        group=[0, 0, 0, 0, 1, 1, 1, 2, 2, 2],
        reward=[1, 0, 1, 0, 0, 0, 0, 1, torch.nan, 0],
        truncated=[0, 0, 0, 0, 1, 1, 1, 0, 0, 0],
        **{"entropy": drawn(3), "logp": drawn(-4), "ref_logp": drawn(-4), **more},
    )


def assert_credit(found, rows):
    torch.testing.assert_close(found, padded(rows, 0), atol=1e-4, rtol=0)
