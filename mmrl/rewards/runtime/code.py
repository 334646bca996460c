"""Reads a reward's code without running it, for what its parameters do not tell."""

import dis
import inspect
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|^<frozen|\b(site|dist)-packages\b")


@dataclass
class Usage:
    """What a function and its helpers mention, on any branch.

    Attributes:
        strings: The string constants, such as the keys that they look up in ``kwargs``.
        names: The attributes and globals.
        arguments: The parameters that they read.
        globals: The globals alone, by the name of their module.
    """

    strings: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    globals: dict[str, set[str]] = field(default_factory=dict)


def usage_of(reward: Any) -> Usage:
    """Follows functions, classes, closures and tables, but into no installed library other than the reward's own."""
    package = _package(getattr(reward, "func", reward))
    usage, seen, queue = Usage(), {}, [reward]
    while queue:
        if id(item := queue.pop()) in seen:
            continue
        seen[id(item)] = item
        if type(item) is not FunctionType:
            queue += _parts(item, package)
            continue
        queue += [cell.cell_contents for cell in item.__closure__ or () if _is_filled(cell)]
        if not _is_own(item, package):
            continue
        codes, used = list(_nested(item.__code__)), globals_in(item.__code__)
        names = {name for code in codes for name in code.co_names}
        usage.names |= names
        usage.arguments |= _arguments_read(item.__code__)
        usage.strings |= {text for code in codes for text in _strings(code.co_consts)}
        usage.globals.setdefault(item.__globals__.get("__name__", ""), set()).update(used)
        for value in (item.__globals__.get(name) for name in used):
            is_helpers = type(value) is ModuleType and _is_own(value, package)
            queue += [vars(value).get(name) for name in names] if is_helpers else [value]
    return usage


def globals_in(code: CodeType) -> set[str]:
    """The global names that some code reads."""
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _arguments_read(code: CodeType) -> set[str]:
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    read = {*code.co_cellvars, *(name for each in loads for name in ([each] if isinstance(each, str) else each))}
    return read.intersection(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _parts(item: Any, package: str) -> list[Any]:
    kind = type(item)  # isinstance would wake a library's lazy proxies
    if issubclass(kind, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if kind in (MethodType, staticmethod, classmethod):
        return [item.__func__, getattr(item, "__self__", None)]
    if issubclass(kind, dict | list | tuple):
        return list(filter(callable, item.values() if issubclass(kind, dict) else item))
    if issubclass(kind, type):
        return [value for cls in item.__mro__ if _is_own(cls, package) for value in vars(cls).values()]
    if kind.__module__ == "functools":  # a cached function
        return [getattr(item, "__wrapped__", None)]
    return [kind, *filter(callable, getattr(item, "__dict__", {}).values())] if _is_own(kind, package) else []


def _is_own(item: Any, package: str) -> bool:
    try:
        return _package(item) == package or not _LIBRARY.search(inspect.getfile(item))
    except (TypeError, OSError):  # a class with no file: built in, or made in a notebook
        return _package(item) == "__main__"


def _package(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
