"""Finds a user's function, named as ``file.py:function``."""

import sys
from collections.abc import Callable
from hashlib import blake2b
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from mmrl.utils.errors import ConfigError, brief, require, suggestion

# Long enough for a function that asks a model about each completion.
_FILE_TIMEOUT = 30.0


class UserFunction:
    """A function, or a reference to one. The file is imported on first use, in the process that calls it."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        self.given = given
        self.path: Path | None = None
        if isinstance(given, str):
            file, _, self.name = given.rpartition(":")
            require(file.endswith(".py"), f"Cannot read the reward {given!r}. Write it as file.py:function.")
            self.path = Path(file).expanduser().resolve()
            require(self.path.is_file(), f"The reward file {self.path} does not exist. {self._fix}")
        else:
            require(callable(given), f"{given!r:.60} is no reward. Give a Reward, a function or file.py:function.")
            self.name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)

    @property
    def _fix(self) -> str:
        return f"Correct {self.given!r} in --model.rewards."

    def timeout(self, given: float | None) -> float:
        """A function given in Python has no timeout by default, since it may share state with its caller."""
        return given if given is not None else _FILE_TIMEOUT if self.path else 0

    def load(self) -> tuple[Callable[..., Any], ModuleType | None]:
        """The function, and the module that it was taken from."""
        if not isinstance(self.given, str):
            return self.given, sys.modules.get(getattr(self.given, "func", self.given).__module__)
        assert self.path
        module = _import(self.path)
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        require(
            self.name in functions,
            f"{self.path} has no function {self.name!r}.{suggestion(self.name, functions)} {self._fix}",
        )
        return functions[self.name], module


def _import(path: Path) -> ModuleType:
    # Named by its path, so that a user's math.py does not take the place of Python's.
    name = f"mmrl_reward_{blake2b(bytes(path), digest_size=8).hexdigest()}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018
        sys.modules[name] = module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the files beside it
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            fix = "Install what it imports." if isinstance(error, ModuleNotFoundError) else "Fix the file."
            raise ConfigError(f"Importing the reward file {path} failed with {brief(error)}. {fix}") from error
    return sys.modules[name]
