"""The KL estimator that losses and credit rules share."""

from jaxtyping import Float
from torch import Tensor


def k3(log_ratio: Float[Tensor, "*shape"], limit: float = 20.0, cap: float | None = 10.0) -> Float[Tensor, "*shape"]:
    """``exp(x) - x - 1``, a one-sample estimate of a KL divergence that is never negative.

    Args:
        log_ratio: x, the other distribution's log-prob less that of the one that was sampled.
        limit: x is clamped to this size first.
        cap: The most that is returned.
    """
    x = log_ratio.clamp(-limit, limit)
    return (x.expm1() - x).clamp(0, cap)
