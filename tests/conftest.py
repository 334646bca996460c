import gc
import shutil
from copy import copy, deepcopy
from functools import cache

import pytest
from jsonargparse import _signatures
from transformers import AutoModelForImageTextToText, GenerationConfig

from mmrl.cli import main
from mmrl.modules import base
from mmrl.policy import loading
from tests.helpers import picture, write_jsonl
from tests.installing import installed  # noqa: F401 (a fixture, built once for all the files that use it)
from tests.tiny import FAMILIES, save_tiny_model

# These start first, so that no pytest-xdist worker is left alone with one of them at the end.
SLOW = ("scaling/", "planning/", "test_second_device", "test_install", "test_every_method", "mmrl/cli/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of a file, and all that use the installed copy, share fixtures and so go to the same worker."""
    items.sort(key=lambda item: not any(name in item.nodeid.partition("::")[0] for name in SLOW))
    for item in items:
        group = "installed" if "installed" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
        if "two_nodes" in item.fixturenames:
            item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    """The libraries' millions of objects stay for good, and going through them again and again is slow."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def signatures_read_once():
    """For each command line, jsonargparse would parse the same classes' source and docstrings many times over."""
    read = cache(_signatures.get_signature_parameters)

    def parameters(owner, method, logger):
        return [copy(each) for each in read(owner, method, logger)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_signatures, "get_signature_parameters", parameters)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of some kind."""
    return cache(lambda kind="qwen2_5_vl": save_tiny_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def terse(tiny, tmp_path_factory):
    """A tiny model for which every third token is an EOS token, so that its completions end."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("terse"), dirs_exist_ok=True)
    config = GenerationConfig.from_pretrained(folder)
    config.eos_token_id = list(range(0, 256, 3))
    config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def loaded_once():
    """For a file whose tests never change a model's folder: each is read once, and a policy gets a copy."""
    weights, adapters = cache(AutoModelForImageTextToText.from_pretrained), cache(loading.load_adapter)

    def copied(name, **options):
        return deepcopy(weights(name, **options))

    def adapter(origin):
        plain = not (origin.processor or origin.processor_kwargs or origin.chat_template_kwargs or origin.changes)
        return adapters(origin.name) if plain else loading.load_adapter(origin)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AutoModelForImageTextToText, "from_pretrained", copied)
        patch.setattr(base, "load_adapter", adapter)
        yield


@pytest.fixture(params=FAMILIES)
def family(request, tiny):
    return tiny(request.param)


@pytest.fixture
def project(tmp_path, tiny, monkeypatch):
    """A user's working folder, with data, a reward file and a config."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for index in range(3):
        picture(index).save(tmp_path / f"{index}.png")
    records = [
        {"id": "one", "problem": "<image>What is it?", "images": ["0.png"], "answer": "1"},
        {"id": "none", "problem": "Two and two?", "images": [], "answer": 4},
        {"id": "two", "problem": "Compare <image> and <image>.", "images": ["1.png", "2.png"], "answer": "2"},
        {"id": "unmarked", "problem": "And this?", "images": ["2.png"], "answer": "3"},
    ]
    write_jsonl(tmp_path / "data.jsonl", records)
    (tmp_path / "my_rewards.py").write_text(
        "def odd(completion_ids):\n    return [sum(ids) % 2 for ids in completion_ids]\n"
        "def broken(id, **kwargs):\n    return [1 / (name != 'two') for name in id]\n"
        "def not_a_number(id, **kwargs):\n    return [float('nan') if name == 'two' else 1 for name in id]\n"
    )
    (tmp_path / "run.yaml").write_text(
        f"model: {{model_name: {tiny()}, rewards: [my_rewards.py:odd], group_size: 3, max_new_tokens: 4}}\n"
        "data: {train: data.jsonl, val: data.jsonl, batch_size: 4, num_workers: 0}\n"
        "trainer: {max_steps: 2, accelerator: cpu}\n"
    )
    return tmp_path


@pytest.fixture
def mmrl(capsys):
    """Runs the command in this process, and gives its exit status and all that it printed."""

    def run(*words):
        status = 0
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
