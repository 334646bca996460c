"""What ms-swift gives the constructor of a reward, and the base class that its plugins import."""

from collections.abc import Mapping
from logging import getLogger
from typing import Any

_DEFAULTS = {
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
}
_LENGTHS = ("max_completion_length", "cosine_max_len", "soft_max_length")


class LengthNotKnown(Exception):
    """Rewards learn ``max_new_tokens`` from their first completion."""


class Arguments:
    """Stands for ms-swift's training arguments: the user's settings, over its defaults."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        vars(self).update({**_DEFAULTS, **settings})

    def set_length(self, max_new_tokens: int | None) -> None:
        for name in _LENGTHS:
            vars(self).setdefault(name, vars(self).get(_LENGTHS[0], max_new_tokens))

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __getattr__(self, name: str) -> Any:
        if name in _LENGTHS:
            raise LengthNotKnown
        raise AttributeError(f"it reads args.{name}, so give it kwargs: {{args: {{{name}: ...}}}}", name=name, obj=self)


class _ORM:
    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


# For where ms-swift is not installed.
STAND_INS: dict[str, Any] = {"ORM": _ORM, "AsyncORM": _ORM, "orms": {}, "get_logger": getLogger}
