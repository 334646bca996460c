"""Imports a reward file from wherever it lies, as a member of its folder, so that relative imports work."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from mmrl.rewards.runtime.training_scripts import run_what_can_run

# Folders are packages below this one, so that a user's math.py does not take the place of Python's.
_ROOT = "mmrl_reward_files"


def import_file(path: Path) -> ModuleType:
    """The file's module. If one of its imports fails, the statements that do not depend on that still run."""
    top = path.parent
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    # For the files beside it, and for its package's imports of itself.
    sys.path += [folder for folder in dict.fromkeys(map(str, (path.parent, top))) if folder not in sys.path]
    package = _package(path.parent)
    if path.name == "__init__.py":
        if vars(package).get("__file__") is None:
            del vars(package)["__getattr__"]
            _run(package, path)
        return package
    name = _child(package, path.stem)
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec
        _run(module_from_spec(spec), path)
    return sys.modules[name]


def _run(module: ModuleType, path: Path) -> None:
    sys.modules[module.__name__], module.__file__ = module, str(path)
    source = path.read_bytes()
    try:
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except ImportError:
            run_what_can_run(module, source)
    except BaseException:
        del sys.modules[module.__name__]
        raise


def _package(folder: Path) -> ModuleType:
    """Its ``__init__.py`` runs only if something is asked of it, since a trainer's would import the whole trainer."""
    name = _ROOT if folder == folder.parent else _child(_package(folder.parent), folder.name)
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = module_from_spec(spec)
        vars(sys.modules[name])["__getattr__"] = partial(_attribute, folder)
    return sys.modules[name]


def _attribute(folder: Path, name: str) -> Any:
    is_module = (folder / f"{name}.py").is_file() or (folder / name).is_dir()
    # Libraries probe every module for attributes of their own.
    asked_by_import = sys._getframe(1).f_globals.get("__name__", "").startswith((_ROOT, "importlib"))
    if is_module or name.startswith("__") or not asked_by_import or not (folder / "__init__.py").is_file():
        raise AttributeError(name)
    return getattr(import_file(folder / "__init__.py"), name)


def _child(package: ModuleType, name: str) -> str:
    return f"{package.__name__}.{name.replace('.', '%2E')}"
