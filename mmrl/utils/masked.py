"""Statistics within each completion, or within pools of values. Padding is ignored, and an empty set gives 0."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

# Values closer than this share of their size differ only by float32 rounding.
ROUNDING = 1e-6


def row_mean(values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"]) -> Float[Tensor, "batch 1"]:
    """The mean of each row."""
    return values.where(mask, 0).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def row_minmax(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], eps: float
) -> Float[Tensor, "batch token"]:
    """Each row scaled to run from 0 to 1. A constant row gives 0."""
    low = values.where(mask, torch.inf).amin(dim=1, keepdim=True)
    high = values.where(mask, -torch.inf).amax(dim=1, keepdim=True)
    return ((values - low) / (high - low).clamp(min=eps)).where(mask, 0)


def row_softmax(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"]
) -> Float[Tensor, "batch token"]:
    """The softmax of each row."""
    return values.where(mask, torch.finfo(values.dtype).min).softmax(dim=1) * mask


def row_top(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], counts: Int[Tensor, "batch"]
) -> Bool[Tensor, "batch token"]:
    """The ``counts`` largest values of each row. Of two equal ones, the earlier wins."""
    order = values.where(mask, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return mask & (order.argsort(dim=1) < counts[:, None])


def row_max(values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"]) -> Float[Tensor, "batch 1"]:
    """The largest value of each row."""
    return values.where(mask, -torch.inf).amax(dim=1, keepdim=True).where(mask.any(dim=1, keepdim=True), 0)


def row_z(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], correction: int = 1
) -> Float[Tensor, "batch token"]:
    """``pool_z``, with each row as a pool."""
    return pool_z(values, mask, torch.arange(len(mask), device=mask.device)[:, None], correction)


def share_of(counts: Int[Tensor, "*shape"], fraction: float, round_up: bool) -> Int[Tensor, "*shape"]:
    """A share of each count, and at least 1. A product such as 0.28 x 25 counts as the whole number that it is."""
    exact = fraction * counts.cpu().double()
    return ((exact - 1e-6).ceil() if round_up else (exact + 1e-6).floor()).clamp(min=1).to(counts)


def pool_mean(
    values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"], pool: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape"]:
    """Elementwise, the mean of the values that have the same number in ``pool``."""
    return pooled(values.where(mask, 0), pool, "sum") / pooled(mask.float(), pool, "sum").clamp(min=1)


def pool_range(
    values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"], pool: Int[Tensor, "*#shape"]
) -> tuple[Float[Tensor, "*shape"], Float[Tensor, "*shape"]]:
    """Elementwise, the least and the largest value of its pool."""
    low = pooled(values.where(mask, torch.inf), pool, "amin")
    high = pooled(values.where(mask, -torch.inf), pool, "amax")
    return low.where(low <= high, 0), high.where(low <= high, 0)


def pool_any(mask: Bool[Tensor, "*shape"], pool: Int[Tensor, "*#shape"]) -> Bool[Tensor, "*shape"]:
    """Elementwise, whether any of its pool is true."""
    return pooled(mask.float(), pool, "amax") > 0


def pool_std(
    values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"], pool: Int[Tensor, "*#shape"], correction: int = 1
) -> Float[Tensor, "*shape"]:
    """Elementwise, the standard deviation of its pool. It divides by the count less ``correction``."""
    squares = (values - pool_mean(values, mask, pool)).square().where(mask, 0)
    return (pooled(squares, pool, "sum") / (pooled(mask.float(), pool, "sum") - correction).clamp(min=1)).sqrt()


def pool_z(
    values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"], pool: Int[Tensor, "*#shape"], correction: int = 1
) -> Float[Tensor, "*shape"]:
    """``(value - mean) / (std + 1e-6)`` within each pool. A pool whose values do not differ gives exactly 0."""
    low, high = pool_range(values, mask, pool)
    varied = high - low > ROUNDING * torch.maximum(high.abs(), low.abs())
    z = (values - pool_mean(values, mask, pool)) / (pool_std(values, mask, pool, correction) + 1e-6)
    return z.where(mask & varied, 0)


def pooled(values: Float[Tensor, "*shape"], pool: Int[Tensor, "*#shape"], how: str) -> Float[Tensor, "*shape"]:
    """Elementwise, the ``sum``, ``amin`` or ``amax`` of its pool."""
    pool = pool.expand_as(values)
    totals = values.new_zeros(int(pool.max()) + 1 if pool.numel() else 0)
    return totals.scatter_reduce(0, pool.flatten(), values.flatten(), how, include_self=False)[pool]
