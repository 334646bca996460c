"""Choosing tokens from a whole update."""

from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.utils.errors import require
from mmrl.utils.masked import row_top, share_of


def top(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], count: int
) -> Bool[Tensor, "batch token"]:
    """So many of the largest values under the mask, or all if there are fewer. Of two equal ones, the earlier wins."""
    counts = mask.sum().clamp(max=count)[None]
    return row_top(values.reshape(1, -1), mask.reshape(1, -1), counts).view_as(mask)


def top_share(
    values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], share: float
) -> Bool[Tensor, "batch token"]:
    """That share of them, rounded up."""
    return top(values, mask, int(share_of(mask.sum(), share, round_up=True)))


def check_fraction(owner: object, fraction: float, usual: float) -> float:
    """Reject a fraction that would choose no token, or all."""
    require(
        0 < fraction < 1, f"{type(owner).__name__}'s fraction must be above 0 and below 1, got {fraction}. Try {usual}."
    )
    return fraction
