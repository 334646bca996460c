import pytest
import torch
from lightning.pytorch import Callback

from mmrl import GRPO, TokenCallback
from mmrl.credit import TokenCredit
from mmrl.objectives import ConstantMean
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, flat, make_module, relative_error

pytestmark = pytest.mark.usefixtures("loaded_once")


class Hook(TokenCallback):
    def __init__(self, change):
        self.change = change

    def on_after_credit(self, trainer, pl_module, rollouts):
        return self.change(rollouts)


class Term(Callback):  # any callback with the hook's name will do
    def __init__(self, term, live=()):
        self.term, self.live = term, live

    def loss_term(self, trainer, pl_module, logp, rollouts):
        return self.term(logp, rollouts)


class Rule(TokenCredit):
    def __init__(self, rule):
        self.rule = rule

    def __call__(self, rollouts):
        return self.rule(rollouts)


def setting(name, value):
    return Hook(lambda rollouts: setattr(rollouts, name, value(rollouts)))


def train(tiny, *callbacks, steps=1, **options):
    return fit(make_module(GRPO, tiny(), max_grad_norm=None, **options), steps, callbacks=callbacks)


def test_callbacks_follow_the_credit_rules_in_order_and_each_update_starts_afresh(tiny):
    seen = []
    add = setting("token_advantage", lambda rollouts: rollouts.token_advantage + 1)
    double = setting("token_advantage", lambda rollouts: rollouts.token_advantage * 2)
    credit = Rule(lambda rollouts: rollouts.token_advantage * 3)
    train(tiny, add, double, Hook(seen.append), steps=4, credit=credit, minibatches=2, passes=2)
    assert [(u.step, u.first_update, len(u)) for u in seen] == [(step, step == 0, 6) for step in range(4)]
    for update in seen:
        expected = (update.advantage[:, None] * 3 + 1) * 2 * update.completion_mask
        torch.testing.assert_close(update.token_advantage, expected)


def test_either_hook_can_double_the_gradient_whatever_the_micro_batches(tiny):
    plain = flat(train(tiny).gradients)
    doubling = setting("token_advantage", lambda rollouts: rollouts.token_advantage * 2)
    reinforce = Term(lambda logp, rollouts: -logp * rollouts.token_advantage)
    for callback in (doubling, reinforce):
        assert relative_error(flat(train(tiny, callback, micro_batch_tokens=1).gradients), 2 * plain) < 1e-4


def test_a_live_signal_carries_gradient_where_there_is_no_advantage(tiny):
    silence = setting("token_advantage", lambda rollouts: 0 * rollouts.token_advantage)
    seen = train(tiny, silence, Term(lambda logp, rollouts: rollouts.signals["entropy"], live=["entropy"]))
    assert seen.metrics[0]["train/term/loss"] == pytest.approx(seen.metrics[0]["train/entropy"], rel=1e-4)
    assert seen.gradients[0].norm() > 0


def test_a_rule_may_return_another_dtype(tiny):
    rollouts = train(tiny, credit=Rule(lambda rollouts: 2 * rollouts.token_advantage.double())).rollouts[0]
    assert torch.equal(rollouts.token_advantage, 2 * rollouts.advantage[:, None] * rollouts.completion_mask)


def test_bfloat16_weights_do_not_round_the_numbers_of_a_method(tiny):
    seen = []

    def look(rollouts):
        clip = torch.where(rollouts.completion_mask, 4e-4, 0)  # as TwoSpanObjective makes its bounds
        seen.extend([(1 + clip).max().item(), ConstantMean(7)(rollouts).max().item()])

    fit(make_module(GRPO, tiny()), callbacks=[Hook(look)], precision="bf16-true")
    assert seen == pytest.approx([1.0004, 1 / (12 * 7)], rel=1e-6)


def test_a_callback_cannot_bring_padding_into_the_loss(tiny):
    def pad(rollouts):
        rollouts.completion_mask[0, 2:] = False
        rollouts.token_advantage = rollouts.loss_mask = torch.ones_like(rollouts.token_advantage)

    rollouts = train(tiny, Hook(pad)).rollouts[0]
    assert rollouts.loss_mask[0].tolist() == rollouts.token_advantage[0].tolist() == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("callback", "credit", "message"),
    [
        (Hook(lambda rollouts: rollouts.token_advantage), None, "Hook.on_after_credit returns is not used"),
        (setting("token_advantage", lambda rollouts: rollouts.advantage), None, r"token_advantage .*got shape \[12\]"),
        (setting("loss_mask", lambda rollouts: None), None, "loss_mask .*got NoneType"),
        (Term(lambda logp, rollouts: logp.mean()), None, r"Term.loss_term returns .*got shape \[\]"),
        (Term(lambda logp, rollouts: 0.0), None, "got float"),
        (Term(None, live=["entropi"]), None, r"Did you mean entropy\?"),
        (Callback(), Rule(lambda rollouts: rollouts.advantage), r"Rule returns .*\[12, 6\]; got shape \[12\]"),
    ],
)
def test_a_mistake_in_a_users_code_is_named(tiny, callback, credit, message):
    with pytest.raises(ConfigError, match=message):
        train(tiny, callback, credit=credit)
