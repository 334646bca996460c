"""95% intervals that allow for both the seeds and the records being a sample."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

Rates = Float[np.ndarray, "seed record"]
# A share of a mean's variance, and its degrees of freedom.
_Part = tuple[float, int]


def margin(rates: Rates) -> float | None:
    """Half the width of the interval round the mean."""
    return _margin([_of_mean(rates.mean(axis=0)), _of_seeds(rates)])


def paired_margin(rates: Rates, baseline: Rates) -> float | None:
    """The same for a difference on the same records, from which how hard each record is cancels."""
    return _margin([_of_mean(rates.mean(axis=0) - baseline.mean(axis=0)), _of_seeds(rates), _of_seeds(baseline)])


def seed_margin(*scores: Sequence[float]) -> float | None:
    """The same for a mean score, or the difference of two, when the records are not known."""
    return _margin([_of_mean(np.asarray(each)) for each in scores]) if min(map(len, scores)) > 1 else None


def _of_mean(values: Float[np.ndarray, "value"]) -> _Part:
    return (float(values.var(ddof=1)) / len(values), len(values) - 1) if len(values) > 1 else (0.0, 0)


def _of_seeds(rates: Rates) -> _Part:
    """How far seeds differ, beyond the noise that the records' share already has: a two-way analysis of variance."""
    (seeds, records), (variance, freedom) = rates.shape, _of_mean(rates.mean(axis=1))
    residuals = rates - rates.mean(axis=0) - rates.mean(axis=1, keepdims=True) + rates.mean()
    noise = float((residuals**2).sum()) / max((seeds - 1) * (records - 1), 1)
    return max(variance - noise / (seeds * records), 0.0), freedom


def _margin(parts: list[_Part]) -> float | None:
    """Each share has its own Student's t. Pooling their degrees of freedom covers too little when seeds are few."""
    squares = [float(stdtrit(freedom, 0.975)) ** 2 * variance for variance, freedom in parts if freedom]
    return sum(squares) ** 0.5 if squares else None
