import sys

import pytest

from mmrl.samplers.vllm import base


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.fixture
def with_vllm(monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda name: name)
