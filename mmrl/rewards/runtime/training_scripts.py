"""Takes rewards from a file that also imports its own trainer, which seldom installs beside mmrl.

Time-R1, Video-R1 and VLM-R1 keep theirs in the training script, and ms-swift's plugins import ms-swift.
"""

import __future__

import ast
import builtins
import warnings
from types import ModuleType
from typing import Any

from mmrl.rewards.runtime import swift
from mmrl.rewards.runtime.code import globals_in, usage_of
from mmrl.utils.errors import ConfigError, brief

# In a module: for each name that is not as the whole file would have left it, the import that failed.
_LOST = "__mmrl_lost__"
_ANY_NAME = "*"


def run_what_can_run(module: ModuleType, source: bytes) -> None:
    """Run the file statement by statement, without the imports that fail and the statements that need them."""
    namespace, flags = vars(module), 0
    lost: dict[str, str] = namespace.setdefault(_LOST, {})
    for statement in _statements(source):
        code = compile(ast.Module([statement], []), str(module.__file__), "exec", flags, dont_inherit=True)
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            flags |= getattr(__future__, statement.names[0].name).compiler_flag
        try:
            exec(code, namespace)
        except Exception as error:
            used = globals_in(code)
            for name in used & namespace.keys():
                if getattr(namespace[name], "__module__", None) == module.__name__:
                    used = used | usage_of(namespace[name]).globals.get(module.__name__, set())
            if isinstance(error, ImportError) or isinstance(statement, ast.Import | ast.ImportFrom):
                cause: str | None = brief(error)
            elif (cause := _cause(used, namespace)) is None:
                raise
            if not _stand_in(statement, namespace):
                lost |= dict.fromkeys(_changed(statement, used, namespace), str(cause))
        else:
            if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
                for name in _bound(statement) - {_ANY_NAME}:
                    lost.pop(name, None)


def require_intact(module: ModuleType, name: str, reward: Any) -> None:
    """Raise if the reward could come to use a name that was lost, for it may catch the error and score 0."""
    if not (lost := vars(module).get(_LOST)):
        return
    used = {name, *(() if reward is None else usage_of(reward).globals.get(module.__name__, ()))}
    if cause := _cause(used, vars(module)):
        raise ConfigError(f"Importing the reward file {module.__file__} failed with {cause}. Install what it imports.")
    if reward is not None:
        warnings.warn(
            f"Part of {module.__file__} cannot be imported ({next(iter(lost.values()))}). "
            "The reward uses nothing of that part, and runs without it.",
            stacklevel=1,
        )


def _statements(source: bytes) -> list[ast.stmt]:
    """With one import for each name, so that a missing name does not take the others with it."""
    statements: list[ast.stmt] = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            statements += [ast.copy_location(ast.ImportFrom(node.module, [n], node.level), node) for n in node.names]
        elif isinstance(node, ast.Import):
            statements += [ast.copy_location(ast.Import([name]), node) for name in node.names]
        else:
            statements.append(node)
    return statements


def _cause(used: set[str], namespace: dict[str, Any]) -> str | None:
    lost = namespace[_LOST]
    undefined = used - namespace.keys() - vars(builtins).keys()
    return next((lost[name] for name in sorted(used) if name in lost), lost.get(_ANY_NAME) if undefined else None)


def _stand_in(statement: ast.stmt, namespace: dict[str, Any]) -> bool:
    if not isinstance(statement, ast.ImportFrom) or (statement.module or "").partition(".")[0] != "swift":
        return False
    (alias,) = statement.names
    if alias.name in swift.STAND_INS:
        namespace[alias.asname or alias.name] = swift.STAND_INS[alias.name]
    return alias.name in swift.STAND_INS


def _changed(statement: ast.stmt, used: set[str], namespace: dict[str, Any]) -> set[str]:
    """What a statement would have bound, and any data that it might have filled in."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    data = {name for name in used & namespace.keys() if isinstance(namespace[name], dict | list | set | None)}
    return _bound(statement) | data


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
