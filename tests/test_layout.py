"""The order of the folders is import-linter's to check: see pyproject.toml."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

from mmrl.utils.moved import MOVED
from tests.helpers import ROOT


def source_files():
    for folder, prefix in {"mmrl": [], "callbacks": ["mmrl"], "datamodules": ["mmrl"]}.items():
        for file in (ROOT / folder).rglob("*.py"):
            parts = [*prefix, *file.relative_to(ROOT).with_suffix("").parts]
            yield ".".join(parts).removesuffix(".__init__"), ".".join(parts[:-1]), file


def test_no_files_import_each_other_in_a_cycle_even_for_types():
    files = list(source_files())
    imports = {name: set() for name, *_ in files}
    for name, package, file in files:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                imports[name] |= {f"{base}.{a.name}" if f"{base}.{a.name}" in imports else base for a in node.names}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, with the cycle
    assert order.index("mmrl.records.part") < order.index("mmrl.credit.pepo") < order.index("mmrl.modules.pepo")


def test_a_released_import_path_gives_the_module_in_its_new_place():
    for old, new in MOVED.items():
        module = import_module(f"mmrl.{old}")
        assert module is import_module(f"mmrl.{new}")
        assert module.__spec__.name == f"mmrl.{new}"
