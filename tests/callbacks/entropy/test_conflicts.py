import pytest
from mmrl.callbacks import (
    STARE,
    AdaptiveEntropyBonus,
    ClipCov,
    CollapseGuard,
    EntropyMinimisation,
    KLCov,
    RolloutMonitor,
    TopEntropyMask,
)

from mmrl import DAPO, GRPO, PEPO
from mmrl.credit import EMRLCredit
from mmrl.objectives import IcePop, SearchSAPO
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module


@pytest.mark.parametrize(
    ("method", "options", "callbacks", "message"),
    [
        (GRPO, {}, [KLCov()], "no effect with one update.*--model.minibatches"),
        (GRPO, {}, [STARE(0.3), AdaptiveEntropyBonus(0.2)], "different targets"),
        (GRPO, {}, [STARE(50)], "cannot pass"),
        (GRPO, {}, [STARE(0.3), CollapseGuard(0.4)], "floor below the target"),
        (GRPO, {}, [STARE(target_share=[1, 0.2]), CollapseGuard()], "floor below the target"),
        (GRPO, {}, [EntropyMinimisation(), AdaptiveEntropyBonus()], "AdaptiveEntropyBonus keeps it up"),
        (GRPO, {}, [ClipCov(), EntropyMinimisation()], "ClipCov keeps it up"),
        (GRPO, {"credit": EMRLCredit()}, [STARE()], "EMRLCredit lowers entropy"),
        (GRPO, {}, [EntropyMinimisation(), TopEntropyMask()], "which TopEntropyMask would shape"),
        (PEPO, {}, [EntropyMinimisation()], "which PEPOCredit would shape"),
        (GRPO, {"objective": SearchSAPO(), "passes": 2}, [EntropyMinimisation()], "which SearchSAPO would shape"),
        (GRPO, {"correction": IcePop()}, [EntropyMinimisation()], "which IcePop would shape"),
        (DAPO, {}, [EntropyMinimisation()], "dynamic_sampling false"),
        (GRPO, {}, [TopEntropyMask(), TopEntropyMask()], "twice"),
        (GRPO, {}, [ClipCov(), ClipCov()], "twice"),
    ],
)
def test_a_combination_is_rejected_before_the_weights_load(tiny, method, options, callbacks, message):
    module = make_module(method, tiny(), **options)
    with pytest.raises(ConfigError, match=message):
        fit(module, callbacks=callbacks)
    assert not hasattr(module, "policy")


def test_a_schedule_needs_a_run_of_known_length(tiny):
    with pytest.raises(ConfigError, match="STARE must know the length"):
        fit(make_module(GRPO, tiny()), -1, callbacks=[STARE([1, 0.5])], max_epochs=-1)


def test_the_command_rejects_a_controller_that_is_listed_twice(project, mmrl):
    status, printed = mmrl("fit", "--config", "run.yaml", "--trainer.callbacks+=STARE", "--trainer.callbacks+=STARE")
    assert status == 1
    assert "STARE is in --trainer.callbacks twice" in printed


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (ClipCov, {"low": 5}, "low < high"),
        (ClipCov, {"fraction": 0}, "above 0"),
        (KLCov, {"coef": 0}, "must be positive"),
        (TopEntropyMask, {"fraction": 1}, "below 1"),
        (CollapseGuard, {"floor": 1, "floor_share": 0.5}, "Remove one"),
        (CollapseGuard, {"floor_share": 1}, "below 1"),
        (CollapseGuard, {"patience": 0}, "at least 1"),
        (CollapseGuard, {"action": "halt"}, "warn or stop"),
        (RolloutMonitor, {"limit": 50}, "from 0 to 1"),
        (RolloutMonitor, {"window": 0}, "at least 1"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        kind(**options)
