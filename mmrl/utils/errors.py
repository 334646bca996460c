"""Errors that the user can fix. The command line prints these without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class MMRLError(Exception):
    """An error whose message names the cause and the fix."""


class ConfigError(MMRLError, ValueError):
    """An option is wrong, or cannot take effect."""


class RecordError(MMRLError, ValueError):
    """A record, or a file that it names, cannot be used."""


class RewardError(MMRLError):
    """A reward raised, or returned something that cannot be trained on."""


def require(condition: bool, message: str) -> None:
    """Raise a ``ConfigError`` unless the condition holds."""
    if not condition:
        raise ConfigError(message)


def not_negative(**options: float) -> None:
    """Reject any of these options that is below 0, or NaN."""
    for name, value in options.items():
        require(value >= 0, f"{name} must be 0 or more, got {value}.")


def positive(**options: float) -> None:
    """Reject any of these options that is not above 0."""
    for name, value in options.items():
        require(value > 0, f"{name} must be above 0, got {value}.")


def at_least_one(**options: int | None) -> None:
    """Reject a count below 1."""
    for name, value in options.items():
        require(value is None or value >= 1, f"{name} must be at least 1, got {value}.")


def brief(error: BaseException) -> str:
    """A library's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('. ')}" if lines else type(error).__name__


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    near = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{near[0]}?" if near else ""
