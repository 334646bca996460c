"""What is logged about completions."""

from mmrl.advantages import tied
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
        tally.mean(f"{stage}/entropy", rollouts.signals["entropy"][rollouts.completion_mask])


def tally_ties(tally: Tally, rollouts: Rollouts) -> None:
    """Add the share of groups whose rewards are all equal."""
    firsts = [rows[0] for rows in rollouts.groups().values()]
    tally.mean("train/tied_groups", tied(rollouts.reward, rollouts.group)[firsts])
