"""Assigns completions to ranks and micro-batches, so that no rank waits long for another.

Under FSDP, ranks sync at every decoder layer. So the micro-batches must be equal, and not only each rank's total.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil

# Micro-batches may be this much above the mean. Closer to it, more groups are split and more pixels move, for no gain.
_SLACK = 1.02
# How finely their size is searched, as a share of the mean.
_STEP = 0.005


@dataclass
class Work:
    """The token cost of some completions of one prompt.

    Attributes:
        holder: The rank that has the prompt's pixels, and is therefore tried first.
        shared: The tokens that each micro-batch with any of these completions runs once.
        completions: The further tokens of each completion, by its row.
    """

    holder: int
    shared: int
    completions: dict[int, int]

    @property
    def tokens(self) -> int:
        return self.shared + sum(self.completions.values())


def balance(groups: Sequence[Work], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, equally many micro-batches of rows, the largest first. Some may be empty.

    They are as few as the budget allows, and then as small as they can be. One is over the budget only if it has a
    single completion.
    """
    groups = sorted(groups, key=lambda group: -group.tokens)
    total, completions = sum(group.tokens for group in groups), sum(len(group.completions) for group in groups)
    if not completions:
        return [[] for _ in range(ranks)]
    fill = cache(lambda count, limit: _fill(groups, ranks, count, limit))
    counts = range(1, ceil(completions / ranks) + 1)  # the last gives each completion its own
    count = counts[bisect_left(counts, True, key=lambda count: fill(count, budget) is not None)]
    mean = total / (ranks * count)
    longest = max(group.shared + max(group.completions.values()) for group in groups)
    limits = [*range(max(ceil(mean * _SLACK), longest), budget, ceil(mean * _STEP)), budget]
    plan = fill(count, limits[bisect_left(limits, True, key=lambda limit: fill(count, limit) is not None)])
    assert plan is not None
    return plan


def _fill(groups: Sequence[Work], ranks: int, count: int, limit: int) -> list[list[list[int]]] | None:
    """Put each group into the emptiest micro-batch of its holder, or else of any rank, or else into several."""
    loads = [[0] * count for _ in range(ranks)]
    batches: list[list[list[int]]] = [[[] for _ in range(count)] for _ in range(ranks)]
    least = [0] * ranks
    for group in groups:
        left = dict(sorted(group.completions.items(), key=lambda item: -item[1]))
        while left:
            rank = group.holder
            if least[rank] + group.shared + sum(left.values()) > limit and least[rank] > min(least):
                rank = least.index(min(least))
            taken = _fitting(left, limit - least[rank] - group.shared)
            if not least[rank] and group.shared + max(left.values()) > limit:
                taken = [next(iter(left))]
            if not taken:
                return None
            place = loads[rank].index(least[rank])
            batches[rank][place] += sorted(taken)
            loads[rank][place] += group.shared + sum(left.pop(row) for row in taken)
            least[rank] = min(loads[rank])
    return [
        [rows for _, rows in sorted(zip(sizes, own, strict=True), reverse=True)]
        for sizes, own in zip(loads, batches, strict=True)
    ]


def _fitting(completions: dict[int, int], room: int) -> list[int]:
    rows = []
    for row, tokens in completions.items():
        if tokens <= room:
            rows.append(row)
            room -= tokens
    return rows
