"""The methods that have a critic."""

import pytest
import torch
from safetensors.torch import load_file

from mmrl import MARLHF, PPO, SAO, MMRLError, StepPO
from mmrl.credit import TEMPOCredit
from mmrl.rewards import Reward
from tests.helpers import fit, flat, make_policy, relative_error
from tests.mmrl.environments.players import Slides
from tests.mmrl.teachers.models import build, data

OPTIONS = {"environment_factory": Slides(), "max_turns": 3, "max_new_tokens": 12, "critic_learning_rate": 1e-3}


def weights(model):
    return flat(model.parameters())


@pytest.mark.parametrize("cls", [PPO, StepPO, SAO, MARLHF])
def test_a_group_of_one_trains_both_models_alike_in_any_micro_batches(terse, cls):
    def run(tokens):
        module = build(terse, cls, group_size=1, critic_warmup_steps=0, micro_batch_tokens=tokens, passes=2, **OPTIONS)
        return module, fit(module, 4, data())

    (module, whole), (_, split) = run(None), run(1)
    assert relative_error(flat(split.gradients), flat(whole.gradients)) < 1e-2
    assert split.metrics[1]["train/value_loss"] == pytest.approx(whole.metrics[1]["train/value_loss"], rel=1e-2)
    assert any(whole.rollouts[0].inserts)
    start = dict(make_policy(terse).named_parameters())
    changed = {name for name, each in module.critic.model.named_parameters() if not torch.equal(each, start[name])}
    assert any(".mlp." in name for name in changed)
    assert any("_attn." in name for name in changed) == (cls is not SAO)


def test_a_value_is_the_head_on_the_state_before_its_token(terse):
    module = build(terse, PPO, **OPTIONS)
    rollouts = fit(module, 2, data()).rollouts[1]
    critic, seen = module.critic, []
    plain = make_policy(terse, share_prefix=False)
    plain.load_state_dict(critic.model.state_dict())
    with plain.model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0][0, :-1])
    ):
        plain.measure(rollouts)
    expected = torch.cat(seen) @ critic.head[:-1] + critic.head[-1]
    torch.testing.assert_close(critic.measure(rollouts)[rollouts.completion_mask], expected, atol=1e-5, rtol=0)


class HasImage(Reward):
    def score(self, completion):
        return float(bool(completion.sample.images))


def test_in_its_warm_up_the_critic_learns_from_tied_groups_and_the_policy_is_frozen(terse):
    module = build(
        terse, PPO, rewards=[HasImage()], critic_warmup_steps=25, critic_learning_rate=3e-3, lr_decay="linear"
    )
    seen = fit(module, 25, data())
    assert seen.metrics[0]["train/explained_variance"] == 0
    assert seen.metrics[-1]["train/explained_variance"] > 0.5
    assert torch.equal(weights(module.policy), weights(make_policy(terse)))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_run_equals_an_unbroken_one_and_an_export_has_no_critic(terse, tmp_path, mmrl, lora):
    def module():
        return build(terse, PPO, lora=lora, critic_warmup_steps=1, critic_updates=2, critic_learning_rate=1e-2)

    whole, first, again = module(), module(), module()
    expected = fit(whole, 4, data()).gradients
    fit(first, 2, data())
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    torch.testing.assert_close(
        fit(again, 4, data(), ckpt_path=tmp_path / "last.ckpt").gradients, expected[-2:], atol=0, rtol=0
    )
    assert torch.equal(weights(again.critic.model), weights(whole.critic.model))
    assert mmrl("export", tmp_path / "last.ckpt", tmp_path / "out")[0] == 0
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(f"{terse}/model.safetensors").keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"credit": TEMPOCredit()}, "TEMPOCredit would compare a group's rewards"),
        ({"share_prefix": False}, "A critic reads the last hidden states"),
        ({"dynamic_sampling": True}, "dynamic sampling drops those"),
        ({"lam": 2}, "lam must be from 0 to 1"),
    ],
)
def test_what_cannot_work_is_named(tiny, options, message):
    with pytest.raises(MMRLError, match=message):
        fit(build(tiny(), PPO, **options))
