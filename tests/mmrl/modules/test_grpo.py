from functools import partial
from itertools import cycle

import pytest
import torch
from mmrl.datamodules import ImageDataModule
from torch.optim import SGD
from torch.utils.data import DataLoader

from mmrl import GRPO, PEPO, LoRA, MMRLError, TokenCallback
from mmrl.bonuses import LengthBonus
from mmrl.credit import TokenCredit
from mmrl.objectives import ClippedObjective, ConstantMean, SequenceMean, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.policy.policy import Policy
from mmrl.rewards import Reward
from mmrl.utils.errors import ConfigError
from tests.helpers import Checksum, fit, flat, make_module, make_policy, mixed_samples, relative_error
from tests.tiny import FAMILIES, OTHER_MODELS

pytestmark = pytest.mark.usefixtures("loaded_once")

# With SGD an error in one update stays small in the next. Adam would blow up the rounding of gradients near 0.
STEADY = {"optimizer": SGD, "learning_rate": 0.02}


def ending_early(module):
    module.configure_model()
    module.policy.vocabulary.eos_ids = torch.arange(0, 256, 5)
    return module


@pytest.fixture
def passes(monkeypatch):
    """For each scoring pass: whether it had a gradient, and how many completions it ran."""
    seen, score = [], Policy.score

    def spy(self, rollouts, *args):
        seen.append((torch.is_grad_enabled(), len(rollouts)))
        return score(self, rollouts, *args)

    monkeypatch.setattr(Policy, "score", spy)
    return seen


class TiesOnText(Checksum):
    def score(self, completion):
        return super().score(completion) + sum(completion.ids) / 1e3 if completion.sample.images else 1


# The average is taken over the log-probs, whatever model gave them, so each needs one family and each family one.
@pytest.mark.parametrize(("kind", "aggregation"), list(zip(FAMILIES, cycle([TokenMean(), SequenceMean()]))))
def test_the_gradient_does_not_change_with_the_micro_batch_size_or_the_path(tiny, kind, aggregation):
    def gradients(**options):
        common = {"aggregation": aggregation, "freeze_vision": False, "kl_coef": 0.1, "passes": 2, **STEADY}
        recorder = fit(ending_early(make_module(PEPO, tiny(kind), **common, **options)), steps=4)
        assert len(set(recorder.rollouts[0].lengths.tolist())) > 2
        return recorder.gradients

    whole = gradients(micro_batch_tokens=10_000)
    for options in ({"micro_batch_tokens": 1}, {"micro_batch_tokens": 130}, {"share_prefix": False}):
        for found, expected in zip(gradients(**options), whole, strict=True):
            assert relative_error(found, expected) < 1e-4


def test_the_gradient_is_that_of_the_formula(tiny):
    recorder = fit(ending_early(make_module(GRPO, tiny(), max_grad_norm=None)))
    rollouts, plain = recorder.rollouts[0], make_policy(tiny(), share_prefix=False)
    rewards = rollouts.reward.view(4, 3)
    advantage = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    (-(plain.score(rollouts).logp * advantage.view(-1, 1)).sum() / rollouts.lengths.sum()).backward()
    expected = flat(p.grad for p in plain.parameters() if p.requires_grad)
    assert relative_error(recorder.gradients[0], expected) < 1e-4
    assert recorder.metrics[0]["train/grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)


def test_training_raises_the_reward(tiny):
    class Low(Reward):
        def score(self, completion):
            return sum(token < 60 for token in completion.ids) / len(completion.ids)

    metrics = fit(make_module(PEPO, tiny(), rewards=[Low()], group_size=8, learning_rate=1e-2), steps=15).metrics
    assert metrics[0]["train/reward"] < 0.4
    assert metrics[-1]["train/reward"] > 0.8
    assert max(row["train/sampler_gap"] for row in metrics) < 1e-4


@pytest.mark.parametrize("cls", [GRPO, PEPO])
def test_one_update_without_kl_takes_one_pass_and_leaves_out_tied_groups(tiny, passes, cls):
    module = make_module(cls, tiny(), rewards=[TiesOnText()], kl_coef=0)
    metrics = fit(module).metrics[0]
    assert passes == [(True, 9)]
    assert metrics["train/tied_groups"] == 0.25
    assert not module._references


def test_leaving_out_tied_groups_changes_nothing(tiny, monkeypatch):
    skipping = fit(make_module(GRPO, tiny(), rewards=[TiesOnText()])).gradients[0]
    monkeypatch.setattr(Loss, "active", lambda self, rollouts: rollouts.lengths > 0)
    assert relative_error(skipping, fit(make_module(GRPO, tiny(), rewards=[TiesOnText()])).gradients[0]) < 1e-5


def test_when_every_group_ties_the_run_goes_on_with_no_gradient(tiny):
    recorder = fit(make_module(GRPO, tiny(), rewards=[lambda answer: [1] * len(answer)]), steps=2)
    assert [gradient.any() for gradient in recorder.gradients] == [False, False]
    assert recorder.metrics[1]["train/tied_groups"] == 1


def test_several_updates_per_rollout_keep_the_old_policy_fixed(tiny, passes):
    module = make_module(GRPO, tiny(), rewards=[TiesOnText()], minibatches=2, passes=2, learning_rate=0.01)
    recorder = fit(module, steps=7)
    assert [row["step"] for row in recorder.metrics] == [4, 7]
    assert passes[:5] == [(False, 3), (True, 6), (True, 3), (True, 6), (True, 3)]
    first = recorder.rollouts[0]
    torch.testing.assert_close(first.old_logp, make_policy(tiny()).measure(first).logp, atol=1e-4, rtol=0)


def test_tied_completions_get_the_old_policys_pass_if_a_callback_may_give_them_credit(tiny, passes):
    class Generous(TokenCallback):
        def on_after_credit(self, trainer, module, rollouts):
            rollouts.token_advantage = rollouts.token_advantage + 1

    for callback, measured in ((TokenCallback(), 3), (Generous(), 6)):
        passes.clear()
        fit(make_module(GRPO, tiny(), rewards=[TiesOnText()], minibatches=2), steps=2, callbacks=[callback])
        assert passes[0] == (False, measured)


def test_rewards_see_the_runs_progress_in_validation_too_and_none_after_the_run(tiny):
    seen = []

    class Watching(Checksum):
        def score(self, completion):
            seen.append((completion.step, completion.progress))
            return super().score(completion)

    data = ImageDataModule(mixed_samples()[:1], mixed_samples()[:1], batch_size=1, num_workers=0)
    module = make_module(GRPO, tiny(), rewards=[Watching()], group_size=2)
    fit(module, steps=2, data=data)
    assert sorted(set(seen)) == [(0, 0), (1, 0.5), (2, 1)]
    module.trainer.validate(module, data, verbose=False)
    assert seen[-1] == (2, 0)


def test_a_bonus_leaves_a_reward_of_its_name_in_the_logs(tiny):
    module = make_module(GRPO, tiny(), rewards=[Checksum(name="length")], bonuses=[LengthBonus(0.2, 0, 9)])
    (rollouts,) = fit(module).rollouts
    assert rollouts.rewards["length_bonus"].any()
    torch.testing.assert_close(rollouts.rewards["length"] + rollouts.rewards["length_bonus"], rollouts.reward)


def test_adapters_load_with_the_callers_lora_and_another_alpha_in_the_config_warns(tiny, tmp_path):
    trained, other = (make_module(GRPO, tiny(), lora=LoRA(2, alpha)) for alpha in (64, 32))
    fit(trained)
    trained.trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = GRPO.load_from_checkpoint(tmp_path / "a.ckpt", lora=LoRA(2, 64))
    assert all(torch.equal(a, b) for a, b in zip(loaded.parameters(), trained.parameters(), strict=True))
    with pytest.warns(UserWarning, match="Set --model.lora.alpha 64"):
        fit(other, steps=2, ckpt_path=tmp_path / "a.ckpt")


def test_the_clip_acts_from_the_second_update_on(tiny):
    tight, loose = (
        fit(make_module(GRPO, tiny(), passes=2, objective=ClippedObjective(clip, clip)), steps=2).gradients
        for clip in (0.01, 100)
    )
    assert torch.equal(tight[0], loose[0])
    assert relative_error(tight[1], loose[1]) > 0.1


@pytest.mark.parametrize("freeze_vision", [True, False])
def test_the_reference_stays_the_starting_model_even_after_a_resume(family, freeze_vision, tmp_path):
    module = make_module(GRPO, family, kl_coef=0.1, freeze_vision=freeze_vision)
    metrics = fit(module, steps=2).metrics
    assert metrics[0]["train/kl"] < 1e-8 < 1e-4 < metrics[1]["train/kl"]
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    resumed = make_module(GRPO, family, kl_coef=0.1, freeze_vision=freeze_vision)
    (rollouts,) = fit(resumed, steps=3, ckpt_path=tmp_path / "a.ckpt").rollouts
    torch.testing.assert_close(rollouts.signals["ref_logp"], make_policy(family).measure(rollouts).logp)
    assert (resumed._references[0].vision_encoder.this_step is resumed.policy.vision_encoder.this_step) == freeze_vision


@pytest.mark.parametrize(
    ("options", "frozen"),
    [({}, ["vis", "connector"]), ({"freeze_vision": False, "freeze_embeddings": True}, ["embed_tokens", "lm_head"])],
)
def test_frozen_weights_stay_and_the_rest_move(family, options, frozen):
    module = make_module(GRPO, family, **options)
    fit(module)
    for (name, after), before in zip(module.policy.named_parameters(), make_policy(family).parameters(), strict=True):
        if "bias" not in name:  # a key's bias shifts all its scores alike, and so has no gradient
            assert torch.equal(after, before) == any(part in name for part in frozen), name


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_with_checkpointing_and_a_trained_vision_encoder(family, precision):
    options = {"freeze_vision": False, "gradient_checkpointing": True}
    module = make_module(PEPO, family, **options)
    recorder = fit(module, steps=2, precision=precision)
    rollouts = recorder.rollouts[0]
    assert module.policy.model.dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)
    assert {value.dtype for value in (rollouts.reward, rollouts.token_advantage, *rollouts.signals.values())} == {
        torch.float32
    }
    assert 1e-4 < (rollouts.old_logp - make_policy(family).measure(rollouts).logp).abs().mean() < 0.05
    assert all(0 < gradient.norm() < 1.01 for gradient in recorder.gradients)


def test_bf16_true_leaves_ratios_exact_and_warns_of_a_rate_that_it_would_round_away(tiny):
    class Seen(ConstantMean):
        def __call__(self, rollouts):
            self.weights, self.cudnn = super().__call__(rollouts), torch.backends.cuda.cudnn_sdp_enabled()
            return self.weights

    seen = Seen(7)
    torch.backends.cuda.enable_cudnn_sdp(True)
    module = make_module(GRPO, tiny(), aggregation=seen, learning_rate=1e-6)
    with pytest.warns(UserWarning, match="lost to rounding"):
        fit(module, precision="bf16-true")
    assert seen.weights.max().item() == pytest.approx(1 / 84, rel=1e-6)
    before, after = (flat(each.parameters()) for each in (make_policy(tiny(), dtype=torch.bfloat16), module))
    assert (before != after).float().mean() < 0.05
    assert (seen.cudnn, torch.backends.cuda.cudnn_sdp_enabled()) == (False, True)


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_a_model_without_an_adapter_trains(tiny, kind):
    recorder = fit(make_module(PEPO, tiny(kind), gradient_checkpointing=True), steps=2)
    assert recorder.gradients[1].norm() > 0
    assert recorder.metrics[1]["train/sampler_gap"] < 1e-4


def test_gradients_are_clipped_by_their_global_norm(tiny):
    free, clipped = (fit(make_module(GRPO, tiny(), max_grad_norm=limit)) for limit in (None, 0.01))
    assert relative_error(clipped.gradients[0], 0.01 * free.gradients[0] / free.gradients[0].norm()) < 1e-4
    assert clipped.metrics[0]["train/grad_norm"] == free.metrics[0]["train/grad_norm"]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("none", [1, 2, 3, 3, 3]), ("linear", [1, 2, 3, 2, 1]), ("cosine", [1, 2, 3, 2.25, 0.75])],
)
def test_the_schedule_and_the_chosen_optimiser(tiny, decay, rates):
    options = {"warmup_steps": 2, "lr_decay": decay, "optimizer": partial(SGD, momentum=0.5), "max_new_tokens": 1}
    module = make_module(GRPO, tiny(), learning_rate=3e-3, **options)
    assert [row["train/learning_rate"] * 1e3 for row in fit(module, steps=5).metrics] == pytest.approx(rates)
    assert module.optimizers().param_groups[0]["momentum"] == 0.5


def test_pepo_starts_as_grpo_and_then_moves_the_credit(tiny):
    grpo = fit(make_module(GRPO, tiny(), aggregation=SequenceMean()), steps=2)
    pepo = fit(make_module(PEPO, tiny(), kl_coef=0, gate_temperature=0.1), steps=2)
    assert torch.equal(grpo.gradients[0], pepo.gradients[0])
    assert relative_error(pepo.gradients[1], grpo.gradients[1]) > 0.01
    last = pepo.rollouts[1]
    last.progress, found = 0.5, last.token_advantage
    last.set_advantage(last.advantage)
    torch.testing.assert_close(found, PEPO("unused", gate_temperature=0.1).credit[0](last))


class Scale(TokenCredit):
    needs = ("entropy",)

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, rollouts):
        return self.factor * rollouts.token_advantage


def test_credit_rules_chain_and_start_afresh_on_each_pass(tiny):
    (rollouts,) = fit(make_module(GRPO, tiny(), credit=[Scale(2), Scale(3)], passes=2), steps=2).rollouts
    torch.testing.assert_close(rollouts.token_advantage, 6 * rollouts.advantage[:, None] * rollouts.completion_mask)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    module = make_module(GRPO, tiny(), credit=Scale(torch.nan))
    with pytest.raises(MMRLError, match="gradient of update 1 is not finite"):
        fit(module)
    assert flat(module.parameters()).isfinite().all()


def test_a_plain_dataloader_of_samples_gives_the_same_step(tiny):
    own = fit(make_module(GRPO, tiny()), data=DataLoader(mixed_samples(), batch_size=4, collate_fn=list))
    assert torch.equal(own.gradients[0], fit(make_module(GRPO, tiny())).gradients[0])


@pytest.mark.parametrize(
    ("options", "trainer", "message"),
    [
        ({"group_size": 1}, {}, "group_size must be at least 2"),
        ({"temperature": 0}, {}, "temperature must be positive"),
        ({"min_new_tokens": 7}, {}, "min_new_tokens must be from 0 to max_new_tokens"),
        ({"max_new_tokens": 5000}, {}, "No room is left for a prompt"),
        ({"val_samples": 4}, {}, "greedy completions are all the same"),
        ({"minibatches": 5}, {}, "minibatches is 5, but a batch has 4 prompts"),
        ({}, {"precision": "64-true"}, "Precision 64-true is not supported"),
        ({}, {"steps": -1, "max_epochs": -1}, "PEPOCredit must know the length of the run"),
    ],
)
def test_an_option_that_cannot_work_is_rejected(tiny, options, trainer, message):
    with pytest.raises(ConfigError, match=message):
        fit(make_module(PEPO, tiny(), **options), **trainer)
