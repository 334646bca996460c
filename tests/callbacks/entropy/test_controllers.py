from types import SimpleNamespace

import pytest
import torch
from mmrl.callbacks import STARE, AdaptiveEntropyBonus, LastCheckpoint

from mmrl import DAPO, GRPO, PAPO, PEPO, PGPO, TGRPO, VPPO, Perceval, VideoKTR
from mmrl.objectives import ClippedObjective
from mmrl.utils.errors import ConfigError
from tests.callbacks.cases import assert_golden_loss, golden_rollouts, logged
from tests.helpers import (
    assert_golden,
    bare_rollouts,
    fit,
    fit_on_video,
    flat,
    golden_cases,
    make_module,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("loaded_once")


def show(controller, entropy, update=None, progress=0.0):
    """Give it an update of a rollout with this entropy, and return what it logs."""
    whole = bare_rollouts([[1, 0]], signals={"entropy": torch.tensor([[float(entropy), 0]])})
    update = update or whole
    update.progress = progress
    controller.on_after_credit(None, SimpleNamespace(rollouts=whole), update)
    return logged(whole) | logged(update)


def test_stare_golden():
    for params, inputs, outputs in golden_cases("stare"):
        options = {"target": params["target_entropy"], "positive_weight": params["positive_weight"]}
        if "step" in params:
            bounds = {"max_weight": params["positive_max"], "min_weight": params["negative_min"]}
            stare = STARE(**options, **bounds, negative_weight=params["negative_weight"], step=params["step"])
            steps = [show(stare, entropy) for entropy in inputs["batch_entropy"]]
            for name, expected in outputs.items():
                assert_golden(torch.tensor([step[f"stare/{name}"] for step in steps]), expected)
            continue
        negative = params["negative_weight"] if params["two_sided"] else None
        stare = STARE(**options, negative_weight=negative, fraction=params["top_fraction"])
        update = golden_rollouts(inputs, old="logp")  # the authors choose by the current policy
        assert show(stare, inputs["batch_entropy"], update)["stare/gate"] == outputs["gate"]
        assert_golden(update.token_advantage, outputs["token_advantages"])
        assert_golden(stare._weights(update) * update.completion_mask, outputs["token_weights"])
        update.old_logp = inputs["old_logp"]
        assert_golden_loss(update, ClippedObjective(params["clip_low"], params["clip_high"]), inputs, outputs)


def test_stare_chooses_among_the_tokens_in_the_loss_and_breaks_ties_by_position():
    update = bare_rollouts(
        [[1, 1, 1], [1, 1, 0], [1, 1, 1]],
        loss_mask=torch.tensor([[0, 1, 1], [1, 1, 0], [1, 1, 1]]).bool(),
        advantage=torch.tensor([1.0, 2, 0]),
        old_logp=-torch.tensor([[9.0, 1, 3], [3, 2, 9], [9, 9, 9]]),
    )
    assert show(STARE(fraction=0.25, positive_weight=2), 0.1, update)["stare/tokens"] == 1 / 8
    assert update.token_advantage.tolist() == [[1, 1, 2], [2, 2, 0], [0, 0, 0]]


def test_the_bonus_acts_on_the_rollout_after():
    bonus, applied = AdaptiveEntropyBonus(), []
    for entropy in [0.1, 0.1, 0.3]:
        show(bonus, entropy)
        applied.append(bonus.gate * bonus.coef)
    assert [*applied, bonus.coef] == pytest.approx([1e-4, 2e-4, 0, 1e-4])


def test_the_coefficient_stays_within_its_bounds():
    bonus = AdaptiveEntropyBonus(step=1, max_coef=2)
    steps = [show(bonus, entropy) for entropy in [1, 0, 0, 0, 1, 1]]
    assert [step["adaptive_entropy_bonus/coef"] for step in steps] == [0, 0, 1, 2, 2, 1]


@pytest.mark.parametrize("kind", [STARE, AdaptiveEntropyBonus])
@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"target": 1.5}, [1.5, 1.5, 1.5]),
        ({"target_share": 0.5}, [1, 1, 1]),
        ({"target": [3, 1, 0]}, [3, 2, 0.5]),
        ({"target_share": [1, 0.5]}, [2, 1.75, 1.25]),
    ],
)
def test_targets(kind, options, targets):
    controller = kind(**options)
    for entropy, progress, target in zip([2, 1.25, 0.75], [0, 0.25, 0.75], targets, strict=True):
        assert show(controller, entropy, progress=progress)["entropy_target"] == target
        assert controller.gate == (entropy < target)


@pytest.mark.parametrize("controller", [STARE(step=0.01), AdaptiveEntropyBonus()])
def test_an_entropy_that_is_not_finite_changes_nothing(controller):
    show(controller, 0.1)
    before = controller.state_dict()
    show(controller, torch.nan)
    assert controller.state_dict() == before


def test_with_the_gate_off_the_gradient_is_the_plain_one(tiny):
    plain = fit(make_module(GRPO, tiny()), 2)
    off = fit(make_module(GRPO, tiny()), 2, callbacks=[STARE(0.01), AdaptiveEntropyBonus(0.01)])
    assert relative_error(flat(off.gradients), flat(plain.gradients)) < 1e-4


def test_a_controller_steps_once_for_each_rollout_and_sees_all_of_it(tiny):
    stare = STARE(target_share=2, step=0.1)
    seen = fit(make_module(GRPO, tiny(), minibatches=2, passes=2), 4, callbacks=[stare])
    assert stare.positive_weight == pytest.approx(1.2)
    assert seen.metrics[0]["train/entropy_target"] == pytest.approx(2 * seen.metrics[0]["train/entropy"])


@pytest.mark.parametrize("method", [DAPO, PAPO, PEPO, PGPO, TGRPO, VPPO, Perceval])
def test_both_controllers_act_under_every_method(tiny, method):
    options = {Perceval: {"judge": lambda completion: []}, TGRPO: {"length_bonus": 0}}.get(method, {})
    controllers = [STARE(target_share=2), AdaptiveEntropyBonus(target_share=2, step=0.1, max_coef=1)]
    seen = fit_on_video(make_module(method, tiny(), max_new_tokens=3, **options), 2, callbacks=controllers)
    assert seen.metrics[-1]["train/stare/tokens"] > 0
    assert seen.metrics[-1]["train/adaptive_entropy_bonus/loss"] < 0


def test_video_ktr_resumes_with_the_controllers_state(tiny, tmp_path):
    def run(steps, **options):
        controllers = [STARE(target_share=2, negative_weight=0.9, step=0.1), AdaptiveEntropyBonus(None, 2, 0.1, 1)]
        module = make_module(VideoKTR, tiny())
        callbacks = [*controllers, LastCheckpoint()]
        fit_on_video(
            module, steps, callbacks=callbacks, enable_checkpointing=True, default_root_dir=tmp_path, **options
        )
        return flat(module.parameters()), [controller.state_dict() for controller in controllers]

    weights, states = run(3)
    run(2)
    resumed, resumed_states = run(3, ckpt_path=tmp_path / "checkpoints/last.ckpt")
    assert resumed_states == states
    assert [states[0]["positive_weight"], states[0]["negative_weight"], states[1]["coef"]] == pytest.approx(
        [1.4, 0.6, 0.3]
    )
    assert torch.equal(resumed, weights)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (STARE, {"target": 1, "target_share": 1}, "Remove one"),
        (STARE, {"target": []}, "positive number"),
        (STARE, {"target_share": 0}, "positive number"),
        (STARE, {"target": float("nan")}, "positive number"),
        (STARE, {"fraction": 0}, "above 0"),
        (STARE, {"positive_weight": 1}, "no effect"),
        (STARE, {"positive_weight": 0.9}, "lower entropy"),
        (STARE, {"negative_weight": 1.1}, "lower entropy"),
        (STARE, {"max_weight": 2}, "Set step too"),
        (STARE, {"positive_weight": 2, "step": 0.1}, "Widen"),
        (AdaptiveEntropyBonus, {"step": 0}, "0 < step"),
        (AdaptiveEntropyBonus, {"step": 0.1}, "step <= max_coef"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        kind(**options)
