"""Notes how an object was made, in plain values that a logger can show and a checkpoint can hold."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

_SECRET = re.compile(r"(.*_)?(api_?key|secret|password|authorization)|(api_|auth_|access_|hf_)?token", re.IGNORECASE)


class KeepsArguments:
    """Keeps its constructor's arguments, as ``plain`` gives them."""

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls.__init__ is object.__init__ and (args or kwargs):  # Python checks that only where there is no __new__
            raise TypeError(f"{cls.__name__}() takes no arguments")
        made = super().__new__(cls)
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        unnamed = {"*": args[len(names) :]} if len(args) > len(names) else {}
        vars(made)["_arguments"] = plain(dict(zip(names, args, strict=False)) | unnamed | kwargs)
        return made


def path_of(value: Any) -> str:
    """Where a class or a function is defined."""
    return f"{value.__module__}.{value.__qualname__}"


def plain(value: Any) -> Any:
    """The value as a config would give it.

    An object is ``{class_path, init_args}``, and a function is ``{function_path, init_args}``. What could not be made
    again from those, or looks like a secret, is ``{unsaved}``.
    """
    if value is None or isinstance(value, bool):
        return value
    converters: dict[type, Any] = {str: str.__str__, Integral: int, Real: float, os.PathLike: os.fspath}
    for kind, convert in converters.items():
        if isinstance(value, kind):
            return convert(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {key: {"unsaved": "a secret"} if _is_secret(key, each) else plain(each) for key, each in value.items()}
    maker, arguments = _maker(value)
    if not hasattr(maker, "__qualname__") or "<" in maker.__qualname__ or "*" in arguments:  # <lambda> or <locals>
        return {"unsaved": getattr(value, "__name__", type(value).__name__)}
    makes_object = isinstance(maker, type) and (isinstance(value, maker) or hasattr(maker, "add_param_group"))
    return {"class_path" if makes_object else "function_path": path_of(maker), "init_args": arguments}


def _is_secret(key: str | int, value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET.fullmatch(str(key).replace("-", "_")))


def _module_of(value: Any) -> str:
    return str(getattr(value, "__module__", ""))


def _maker(value: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(value, KeepsArguments):
        return type(value), value._arguments
    if isinstance(value, type) or inspect.isfunction(value):
        return value, {}
    if is_dataclass(value):
        return type(value), plain({each.name: getattr(value, each.name) for each in fields(value) if each.init})
    if isinstance(value, partial):
        # The command line's optimiser comes wrapped in the parser's own functions.
        called = [each for each in (value.func, *value.args) if not _module_of(each).startswith("jsonargparse.")]
        if len(called) == 1 and not inspect.ismethod(called[0]):
            return called[0], plain(value.keywords)
    return None, {}
