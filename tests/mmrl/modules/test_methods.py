"""The perception and temporal methods, in real steps."""

import math
from functools import cache

import pytest
import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, PAPO, PEPO, PGPO, TGRPO, VPPO, Perceval, VideoKTR
from mmrl.bonuses import LengthBonus, TemporalBonus
from mmrl.credit import PercevalCredit
from mmrl.objectives import PerceptionLoss, SequenceMean
from mmrl.records.rollouts import Sampling
from mmrl.utils.errors import ConfigError
from tests.helpers import bare_prompt, bare_rollouts, fit, fit_on_video, make_module, relative_error, sample

pytestmark = pytest.mark.usefixtures("loaded_once")


def first_letter(completion):
    return [(0, 1)] if completion.text else []


METHODS = {
    "VideoKTR": (VideoKTR, {}),
    "VPPO": (VPPO, {"dynamic_sampling": False}),
    "VPPO exact": (VPPO, {"dynamic_sampling": False, "exact_kl": True, "pattern_per_answer": False}),
    "PGPO": (PGPO, {"dynamic_sampling": False}),
    "TGRPO": (TGRPO, {"length_bonus": 0, "margin": 0}),
    "PAPO": (PAPO, {"gamma": 0.5}),
    "PAPO with gradient": (PAPO, {"gamma": 0.5, "eta": 0.1, "through_blackened": True}),
    "Perceval": (Perceval, {"judge": first_letter, "penalty": 0.5}),
}


@pytest.fixture(scope="module")
def gradient(tiny):
    @cache
    def of(cls, **options):
        module = make_module(cls, tiny(), group_size=5, max_grad_norm=None, aggregation=SequenceMean(), **options)
        return fit_on_video(module).gradients[0]

    return of


@pytest.mark.parametrize(("cls", "options"), METHODS.values(), ids=METHODS)
def test_a_method_changes_the_gradient_and_micro_batches_do_not(gradient, cls, options):

    whole = gradient(cls, **options)
    assert relative_error(gradient(cls, micro_batch_tokens=1, **options), whole) < 1e-4
    assert relative_error(gradient(GRPO), whole) > 0.01


@pytest.mark.parametrize("cls", [VideoKTR, VPPO, PGPO, PAPO])
def test_the_perception_methods_train_on_images_too(tiny, cls):
    assert fit(make_module(cls, tiny("smolvlm"))).gradients[0].norm() > 0


def test_the_blackened_view_carries_a_gradient_only_when_asked(tiny):
    fixed, live = (fit(make_module(PAPO, tiny(), gamma=1.0, through_blackened=through)) for through in (False, True))
    assert live.metrics[0]["train/perception_kl"] == pytest.approx(fixed.metrics[0]["train/perception_kl"], rel=1e-4)
    assert relative_error(live.gradients[0], fixed.gradients[0]) > 0.01


def test_papos_loss_by_hand():
    blackened = torch.tensor([[-2.0, 9], [-2, -2]])
    fields = {"prompts": [bare_prompt(), bare_prompt(False)], "group": torch.arange(2)}
    rollouts = bare_rollouts(torch.ones(2, 2), signals={"logp_blackened": blackened}, **fields)
    logp = torch.full((2, 2), -1.0, requires_grad=True)
    loss = PerceptionLoss(gamma=0.5, eta=0.1)(logp, rollouts)
    loss.sum().backward()
    torch.testing.assert_close(loss, torch.tensor([[0.1 - 0.5 / math.e, 0.1 - 5], [0, 0]]))
    # The second token is at the cap, so only eta moves it.
    torch.testing.assert_close(logp.grad, torch.tensor([[-0.1 - 0.5 * (1 - 1 / math.e), -0.1], [0, 0]]))


def test_the_temporal_bonus_by_hand():
    prompts = [bare_prompt(has_order=True), bare_prompt(), bare_prompt(has_order=True)]
    accuracy = torch.tensor([1, 0.1, 1, 0.5, 1, 1, 1, 0, 1, 0, 0, 0])
    fields = {"group": torch.arange(3).repeat_interleave(4), "sampling": Sampling(group_size=4)}
    rollouts = bare_rollouts(torch.ones(12, 1), prompts=prompts, accuracy=accuracy, **fields)

    def ask_again(shuffled, size):
        assert size == 2
        assert [each.media[0].digests[::-1] for each in shuffled] == [prompts[0].media[0].digests] * 2
        # 0.65 reaches 0.8 x 0.75, and 0.25 falls short of 0.8 x 0.5.
        return bare_rollouts(torch.ones(4, 1), group=torch.tensor([0, 0, 1, 1]), accuracy=torch.tensor([1, 0.5, 1, 0]))

    assert TemporalBonus()(rollouts, ask_again).tolist() == pytest.approx([0.3, 0, 0.3, 0.3] + [0] * 8)


def test_the_length_bonus_by_hand():
    mask = torch.arange(5) < torch.tensor([[2], [4], [5], [3], [3], [3]])
    fields = {"prompts": [bare_prompt()] * 2, "group": torch.tensor([0, 0, 0, 0, 1, 1])}
    rollouts = bare_rollouts(mask, accuracy=torch.tensor([1.0, 1, 1, 0, 1, 0]), **fields)
    assert LengthBonus(0.5, 2, 4)(rollouts, None).tolist() == [0.5, 0.5, 0, 0, 0, 0]


def test_shuffled_completions_are_never_trained_on(tiny):
    recorder = fit_on_video(make_module(TGRPO, tiny(), length_bonus=0, margin=0))
    (rollouts,) = recorder.rollouts
    assert len(rollouts) == 12
    assert "train/shuffled_accuracy" in recorder.metrics[0]
    torch.testing.assert_close(rollouts.reward, rollouts.rewards["checksum"] + rollouts.rewards["temporal"])


@pytest.mark.parametrize(
    ("cls", "kind", "options", "message"),
    [
        (TGRPO, "qwen2_5_vl", {"length_bonus": 0}, "TemporalBonus acts on videos alone"),
        (TGRPO, "qwen2_5_vl", {}, "LengthBonus pays from 320 tokens"),
        (VideoKTR, "qwen2_5_vl", {"entropy_ratio": 0, "visual_ratio": 0}, "VideoKTRCredit acts on videos alone"),
        (GRPO, "qwen2_5_vl", {"credit": PercevalCredit()}, "Add one to --model.rewards, such as SpanJudge"),
    ],
)
def test_a_method_rejects_where_it_has_no_meaning_before_any_weights_load(tiny, cls, kind, options, message):
    module = make_module(cls, tiny(kind), **options)
    with pytest.raises(ConfigError, match=message):
        fit(module)
    assert not hasattr(module, "policy")


@pytest.mark.parametrize("cls", [PEPO, VideoKTR, VPPO, PGPO, PAPO])
def test_a_perception_method_rejects_a_dataset_of_text(tiny, cls):
    with pytest.raises(ConfigError, match="acts on images and videos alone"):
        fit(make_module(cls, tiny()), data=ImageDataModule([sample("?")], batch_size=1, num_workers=0))
