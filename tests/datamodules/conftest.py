import pytest
from mmrl.datamodules.warn_once import warn_once


@pytest.fixture(autouse=True)
def clean_start(tmp_path_factory, monkeypatch):
    import datasets  # here and in the tests, so that they can be collected on a machine without it

    warn_once.cache_clear()
    monkeypatch.setenv("MMRL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
