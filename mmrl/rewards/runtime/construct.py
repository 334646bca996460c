"""Makes a reward from its class, as ms-swift would, or from a factory such as TRL's ``get_cosine_scaled_reward``."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mmrl.rewards.runtime import swift
from mmrl.rewards.runtime.signatures import reads_completions
from mmrl.utils.errors import ConfigError, brief, require


def is_maker(function: Callable[..., Any]) -> bool:
    """Whether it is a class or a factory, so that the reward is what it returns."""
    if isinstance(function, type):
        return True
    signature = inspect.signature(function)
    named_so = getattr(function, "__name__", "").startswith(("get_", "make_", "create_", "build_"))
    return "Callable" in str(signature.return_annotation) or (named_so and not reads_completions(signature))


class Made:
    """Holds the reward as ``function``. One that needs the run's length limit is complete only after ``finish``."""

    def __init__(self, maker: Callable[..., Any], kwargs: Mapping[str, Any], name: str) -> None:
        self._maker, self._kwargs, self._name = maker, dict(kwargs), name
        self._args: swift.Arguments | None = None
        if isinstance(maker, type):
            self._offer_args(maker)
        self._waits = True
        with suppress(swift.LengthNotKnown):
            self._make()
        if self._waits:
            self.function = object.__new__(maker)  # type: ignore[arg-type]  # enough to read its signature
        require(
            callable(self.function),
            f"The reward class {maker.__name__} cannot be called. Give it a __call__ method."
            if isinstance(maker, type)
            else f"{name} was taken for a factory, but returned no function. If it is the reward, set its signature.",
        )

    def _offer_args(self, cls: type) -> None:
        parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        given = self._kwargs.get("args", {})
        takes_args = "args" in parameters and parameters["args"].kind != inspect.Parameter.VAR_POSITIONAL
        if takes_args and isinstance(given, Mapping):
            self._args = self._kwargs["args"] = swift.Arguments({**self._kwargs, **given})

    def finish(self, max_new_tokens: int | None) -> None:
        """Call this before each use."""
        if self._args is not None:
            self._args.set_length(max_new_tokens)
        if self._waits:
            self._make()

    def _make(self) -> None:
        try:
            self.function, self._waits = self._maker(**self._kwargs), False
        except swift.LengthNotKnown:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(f"Making the reward {self._name!r} raised {brief(error)}. Check its kwargs.") from error
