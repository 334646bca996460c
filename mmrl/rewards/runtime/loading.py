"""Finds a user's function, named as ``file.py:function`` or ``package.module:function``."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from mmrl.rewards.runtime.files import import_file
from mmrl.rewards.runtime.training_scripts import require_intact
from mmrl.utils.errors import ConfigError, RewardError, brief, require, suggestion

# Long enough for a function that asks a model about each completion.
_FILE_TIMEOUT = 30.0


class UserFunction:
    """A function, or a reference to one. Its module is imported on first use, in the process that calls it.

    For messages, ``kind`` says what it is, and ``option`` where the user named it.
    """

    def __init__(self, given: str | Callable[..., Any], kind: str = "reward", option: str = "--model.rewards") -> None:
        self.given = given
        self._kind = kind
        self._option = option
        self.path: Path | None = None
        self._loaded: tuple[Callable[..., Any], ModuleType] | None = None
        if not isinstance(given, str):
            require(callable(given), f"{given!r:.60} is no reward. Give a Reward, a function or file.py:function.")
            self.name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
            return
        self._module, _, self._attribute = given.rpartition(":")
        self.name = self._attribute.rpartition(".")[2]
        if self._module.endswith(".py"):
            self.path = Path(self._module).expanduser().resolve()
            require(self.path.is_file(), f"The {kind} file {self.path} does not exist. {self._fix}")
            return
        require(
            all(part.isidentifier() for part in self._module.split(".")),
            f"Cannot read the {kind} {given!r}. Write it as file.py:function, or package.module:function.",
        )
        if str(Path.cwd()) not in sys.path:  # as `python -m` has it, and the `mmrl` command does not
            sys.path.append(str(Path.cwd()))
        package = self._module.partition(".")[0]
        require(
            package in sys.modules or find_spec(package) is not None,
            f"The {kind}'s package {package} is neither installed nor in this folder. {self._fix}",
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    @property
    def _fix(self) -> str:
        return f"Correct {self.given!r} in {self._option}."

    def timeout(self, given: float | None) -> float:
        """A function given in Python has no timeout by default, since it may share state with its caller."""
        return given if given is not None else _FILE_TIMEOUT if isinstance(self.given, str) else 0

    def load(self) -> tuple[Callable[..., Any], ModuleType | None]:
        """The function, and the module that it was taken from."""
        if not isinstance(self.given, str):
            return self.given, sys.modules.get(getattr(self.given, "func", self.given).__module__)
        if self._loaded is None:
            module = self._import()
            self._loaded = self._find(module), module
        return self._loaded

    def _import(self) -> ModuleType:
        what = f"file {self.path}" if self.path else f"module {self._module}"
        try:
            return import_file(self.path) if self.path else import_module(self._module)
        except SystemExit as error:
            raise RewardError(
                f"The {self._kind} {what} ended as it started: importing it calls sys.exit({error.code!r}). "
                "Move that under `if __name__ == '__main__':`."
            ) from error
        except Exception as error:
            fix = "Install what it imports." if isinstance(error, ImportError) else "Fix the file."
            raise ConfigError(f"Importing the {self._kind} {what} failed with {brief(error)}. {fix}") from error

    def _find(self, module: ModuleType) -> Callable[..., Any]:
        found: Any = module
        owner, names = module, self._attribute.split(".")
        for name in names:
            owner, found = found, getattr(found, name, None)
        require_intact(module, names[0], found)
        if not callable(found):
            near = suggestion(self.name, [name for name in dir(owner) if not name.startswith("__")])
            raise ConfigError(f"{self.path or self._module} has no function {self._attribute!r}.{near} {self._fix}")
        return found
