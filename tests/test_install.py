import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.helpers import ROOT, doc_examples, read_metrics
from tests.installing import copy_repository, install

FOLDERS = {"mmrl": "mmrl", "callbacks": "mmrl/callbacks", "configs": "mmrl/configs", "datamodules": "mmrl/datamodules"}


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_git")
    return install(f"git+{copy_repository(folder / 'source').as_uri()}", folder / "venv")


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix() for file in files if not file.name.startswith(".")}


def test_every_library_that_the_source_imports_is_a_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["vllm"]]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in wanted}
    trees = [ast.parse(file.read_text("utf-8")) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    libraries = {name.partition(".")[0] for name in modules} - {"mmrl", *sys.stdlib_module_names}
    owners = packages_distributions()
    assert {
        name for name in libraries if owners.get(name, [name])[0].lower().replace("-", "_") not in declared
    } == set()


@pytest.mark.parametrize("origin", ["installed", "from_git"])
def test_an_installed_copy_is_whole_and_runs_the_quickstart(origin, request, tiny, tmp_path):
    installation = request.getfixturevalue(origin)
    wanted = {f"{place}/{name}" for folder, place in FOLDERS.items() for name in files_in(ROOT / folder)}
    found = {name for name in files_in(installation.packages) if ".dist-info/" not in name} - {"borrowed.pth"}
    assert found == wanted
    where = "from importlib.util import find_spec; print(find_spec('mmrl').origin)"
    assert installation.run("python", "-c", where, cwd=tmp_path).strip() == f"{installation.packages}/mmrl/__init__.py"

    for name in FOLDERS.keys() - {"mmrl"}:  # as users often have
        (tmp_path / f"{name}.py").write_text("raise ImportError('This is not part of mmrl.')")
    short = "--trainer.max_steps 1 --trainer.limit_val_batches 1 --data.val_batch_size 2 --trainer.accelerator cpu"
    model = ("--model.model_name", tiny("smolvlm"))
    installation.run("mmrl", "fit", "--config", "quickstart", *model, *short.split(), cwd=tmp_path)
    rows = read_metrics(tmp_path / "runs/quickstart/version_0")
    assert [row["step"] for row in rows if "train/loss" in row] == [1]


def test_a_users_own_classes_load_from_yaml_and_from_the_command_line(installed, tiny, tmp_path):
    (tmp_path / "callbacks.py").write_text("\n".join(doc_examples("extending.md", "python")))
    [config], [command] = (doc_examples("extending.md", language) for language in ("yaml", "bash"))
    (tmp_path / "mine.yaml").write_text(config)
    short = "--trainer.max_steps 1 --data.val null --data.num_workers 0 --trainer.accelerator cpu"
    installed.run(*f"{command} {short}".replace("\\", "").split(), "--model.model_name", tiny("smolvlm"), cwd=tmp_path)
    [row] = read_metrics(tmp_path / "runs/quickstart/version_0")
    for name in ("reward/brevity", "surprise", "distinct_completions", "entropy_floor/tokens", "entropy_floor/loss"):
        assert row[f"train/{name}"] > 0
    assert "train/repeated" in row
    assert row["train/completions"] == 4 * 8 * 2
