"""What is logged about completions."""

from typing import Any, get_args

import torch

from mmrl.advantages import tied
from mmrl.records.episode import End
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.tally import Tally


def tally_completions(tally: Tally, stage: str, rollouts: Rollouts, rewards: RewardSet) -> None:
    """Add the rewards, lengths and entropy of some completions."""
    tally.mean(f"{stage}/reward", rollouts.reward)
    for name, scores in rollouts.rewards.items():
        tally.mean(f"{stage}/reward/{name}", scores)
    for name, count in rewards.take_counts().items():
        tally.total(f"{stage}/reward/{name}", count)
    tally_lengths(tally, stage, rollouts)


def tally_lengths(tally: Tally, stage: str, rollouts: Rollouts) -> None:
    """Add what needs no reward."""
    tally.mean(f"{stage}/length", rollouts.lengths)
    tally.mean(f"{stage}/truncated", rollouts.truncated)
    if "entropy" in rollouts.signals:
        own = rollouts.completion_mask & ~rollouts.rescored[:, None]  # the others' comes with their pass
        tally.mean(f"{stage}/entropy", rollouts.signals["entropy"][own])
    tally_episodes(tally, stage, rollouts)


def tally_episodes(tally: Tally, stage: str, rollouts: Rollouts) -> None:
    """Add the use of tools, so that it cannot die out unseen."""
    if not (episodes := [each for each in rollouts.episodes if each]):
        return
    figures: dict[str, list[Any]] = {
        "turns": [len(each.turns) for each in episodes],
        "tool_calls": [len(each.calls) for each in episodes],
        "tool_errors": [call.error is not None for each in episodes for call in each.calls],
        "step_reward": [sum(each.step_rewards) for each in episodes],
        **{f"episode_end/{end}": [each.end == end for each in episodes] for end in get_args(End)},
    }
    for episode, accuracy in zip(rollouts.episodes, rollouts.accuracy.tolist(), strict=True):
        used = episode and (episode.calls or len(episode.turns) > 1)
        figures.setdefault(f"accuracy_{'with' if used else 'without'}_tools", []).append(accuracy)
    for name, values in figures.items():
        tally.mean(f"{stage}/{name}", torch.tensor(values, dtype=torch.float32))


def tally_kinds(tally: Tally, rollouts: Rollouts) -> None:
    """Add the count and the reward of each kind of completion that a source made."""
    for kind in set(rollouts.kinds):
        rows = [row for row, own in enumerate(rollouts.kinds) if own == kind]
        tally.total(f"train/source/{kind or 'plain'}/completions", len(rows))
        tally.mean(f"train/source/{kind or 'plain'}/reward", rollouts.reward[rows])


def tally_ties(tally: Tally, rollouts: Rollouts) -> None:
    """Add the share of groups whose rewards are all equal."""
    firsts = [rows[0] for rows in rollouts.groups().values()]
    tally.mean("train/tied_groups", tied(rollouts.reward, rollouts.group)[firsts])
