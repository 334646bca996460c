"""Resuming with a config that has changed."""

from functools import partial

import pytest
from torch.optim import SGD, AdamW

from mmrl import GRPO
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module


@pytest.fixture(scope="module")
def resume(tiny, tmp_path_factory):
    """Goes on to step 4 from a run of 2, whose rate has decayed to 0."""
    path, common = tmp_path_factory.mktemp("run") / "a.ckpt", {"lr_decay": "linear", "max_new_tokens": 1}
    first = make_module(GRPO, tiny(), **common)
    fit(first, steps=2)
    first.trainer.save_checkpoint(path)

    def run(**options):
        module = make_module(GRPO, tiny(), **common, **options)
        return module, [row["train/learning_rate"] for row in fit(module, steps=4, ckpt_path=path).metrics]

    return run


def test_a_longer_run_follows_its_own_schedule(resume):
    assert resume()[1] == pytest.approx([5e-4, 2.5e-4])


def test_a_new_rate_and_new_settings_take_effect_and_the_moments_stay(resume):
    module, rates = resume(learning_rate=1e-4, optimizer=partial(AdamW, weight_decay=0.3))
    (optimizer,) = module.trainer.optimizers
    assert rates == pytest.approx([5e-5, 2.5e-5])
    assert optimizer.param_groups[0]["weight_decay"] == 0.3
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"optimizer": SGD}, "is AdamW, and the config's is SGD"), ({"freeze_vision": False}, "freeze_vision or")],
)
def test_a_state_that_cannot_fit_is_rejected(resume, options, message):
    with pytest.raises(ConfigError, match=message):
        resume(**options)
