"""Learning from pairs of a better and a worse completion."""

from mmrl.preference.credit import DPOCredit

__all__ = ["DPOCredit"]
