"""Warnings that would otherwise be repeated for each record of a dataset."""

import warnings
from functools import cache


@cache
def warn_once(message: str) -> None:
    """Python's own "once" is forgotten whenever any library touches the warning filters."""
    warnings.warn(message, stacklevel=2)
