"""What is logged about completions."""

import math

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
    tally.mean(f"{stage}/length", rollouts.lengths)
    tally.mean(f"{stage}/truncated", rollouts.truncated)
    if "entropy" in rollouts.signals:
        tally.mean(f"{stage}/entropy", rollouts.signals["entropy"][rollouts.completion_mask])


def tally_ties(tally: Tally, rollouts: Rollouts) -> None:
    """Add the share of groups whose rewards are all equal."""
    firsts = [rows[0] for rows in rollouts.groups().values()]
    tally.mean("train/tied_groups", tied(rollouts.reward, rollouts.group)[firsts])


def pass_at_k(total: int, correct: int, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k completions is correct."""
    return 1 - math.comb(total - correct, k) / math.comb(total, k)


def tally_passes(tally: Tally, stage: str, rollouts: Rollouts, rewards: RewardSet) -> None:
    """Add pass@k for each power of two below the group size, and for the group size."""
    size = rollouts.sampling.group_size
    judged, correct = (flags.tolist() for flags in rewards.passed(rollouts))
    for rows in rollouts.groups().values():
        if any(judged[row] for row in rows):
            for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
                tally.mean(f"{stage}/pass@{k}", pass_at_k(len(rows), sum(correct[row] for row in rows), k))
