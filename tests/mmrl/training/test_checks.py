from types import SimpleNamespace

import pytest

from mmrl.training.checks import may_train_on


@pytest.mark.parametrize("count", [3, 30_000, 80_000])
def test_each_of_two_datasets_that_take_turns_is_found(count):
    module = SimpleNamespace(trainer=SimpleNamespace(datamodule=SimpleNamespace(samples={"train": range(count)})))
    assert may_train_on(module, lambda index: index % 2 == 0)
    assert may_train_on(module, lambda index: index % 2 == 1)
    assert not may_train_on(module, lambda index: index < 0)
