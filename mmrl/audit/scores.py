"""How well claimed credit agrees with the estimated true credit, with intervals over records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit
from scipy.stats import rankdata

_TOP = 0.2
# Steps of the value that differ by less are ties, which rounding alone sets apart.
_DIGITS = 9

PerToken = Float[np.ndarray, "token"]
# Over some completions: the ranks' products, the claimed and the true ranks' squares, the top fifth's credit, and all.
Sums = Float[np.ndarray, "5"]


@dataclass
class Audited:
    """One completion.

    Attributes:
        record: Its record's number in the audit.
        direction: 1 if it did better than its group's mean, and otherwise -1.
        values: Two independent estimates of the value before each token, and last the outcome.
        claimed: Each rule's advantage for each token.
    """

    record: int
    direction: int
    values: Float[np.ndarray, "2 token+1"]
    claimed: dict[str, PerToken]

    @property
    def halves(self) -> Float[np.ndarray, "2 token"]:
        return np.diff(self.values).round(_DIGITS)

    @property
    def credit(self) -> PerToken:
        """By how much each token changed the value."""
        return np.diff(self.values.mean(axis=0)).round(_DIGITS)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, which takes two records or more."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Agreement:
    """A rule's two scores.

    Attributes:
        rank_correlation: Spearman's, between claimed and true credit, with tokens ranked within their completion.
        top_fifth_share: Of the whole change in value, the share on the fifth of tokens that the rule puts first.
    """

    rank_correlation: Estimate
    top_fifth_share: Estimate


def agreement(completions: Sequence[Audited], claim: Callable[[Audited], PerToken]) -> Agreement:
    """The share is of signed credit, toward the outcome. So noise cancels in it, where absolute values would add up."""
    sums = _by_record(completions, lambda each: _sums(claim(each), each.credit, each.direction))
    return Agreement(_jackknife(sums, _correlation, -1, 1), _jackknife(sums, _share, -np.inf, np.inf))


def ceiling(completions: Sequence[Audited]) -> Agreement:
    """About the most that a rule could score, judged by how each half of the branches agrees with the other.

    The correlation is the root of the Spearman-Brown reliability. With few branches it errs high, since the halves'
    ranks also agree in the skew of their noise. The share errs low, as noise hinders one half's choice.
    """

    def both_ways(each: Audited) -> Sums:
        one, other = each.halves
        return _sums(one, other, each.direction) + _sums(other, one, each.direction)

    def root_reliability(half: float) -> float:
        return (2 * max(half, 0) / (1 + max(half, 0))) ** 0.5

    sums = _by_record(completions, both_ways)
    halves = _jackknife(sums, _correlation, -1, 1)
    low, high = (each if each is None else root_reliability(each) for each in (halves.low, halves.high))
    correlation = Estimate(root_reliability(halves.value), low, high)
    return Agreement(correlation, _jackknife(sums, _share, -np.inf, np.inf))


def _sums(claimed: PerToken, true: PerToken, direction: int) -> Sums:
    claimed, true, count = direction * claimed, direction * true, len(true)
    one, other = ((rankdata(each) - (count + 1) / 2) / count for each in (claimed, true))
    above, through = rankdata(-claimed, "min") - 1, rankdata(-claimed, "max")
    top = np.clip((_TOP * count - above) / (through - above), 0, 1)  # tied tokens share what is left of the fifth
    return np.array([one @ other, one @ one, other @ other, top @ true, true.sum()])


def _correlation(sums: Sums) -> float:
    return float(sums[0] / (sums[1] * sums[2]) ** 0.5) if sums[1] * sums[2] > 0 else 0.0


def _share(sums: Sums) -> float:
    """If the branches found no change in value, no choice of tokens beats an even one."""
    return float(sums[3] / sums[4]) if sums[4] > 10**-_DIGITS else _TOP


def _by_record(completions: Sequence[Audited], of: Callable[[Audited], Sums]) -> Float[np.ndarray, "record 5"]:
    sums: dict[int, Sums] = {}
    for each in completions:
        sums[each.record] = sums.get(each.record, 0) + of(each)
    return np.stack(list(sums.values()))


def _jackknife(
    sums: Float[np.ndarray, "record 5"], statistic: Callable[[Sums], float], least: float, most: float
) -> Estimate:
    """Records are left out in turn, since neighbouring tokens share noise and a group's completions share a prompt."""
    value, count = statistic(sums.sum(axis=0)), len(sums)
    if count < 2:
        return Estimate(value, None, None)
    without = np.array([statistic(np.delete(sums, record, axis=0).sum(axis=0)) for record in range(count)])
    margin = float(stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without.var()))
    return Estimate(value, max(least, value - margin), min(most, value + margin))
