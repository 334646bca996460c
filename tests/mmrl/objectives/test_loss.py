"""The averages, the corrections and the KL estimators, and how the loss puts them together."""

import math

import pytest
import torch

from mmrl.credit import DropTruncatedCredit
from mmrl.objectives import (
    BalancedMean,
    ClippedObjective,
    ConstantMean,
    IcePop,
    MaskedCorrection,
    Objective,
    ReferenceKL,
    SequenceMean,
    TokenMean,
    TruncatedCorrection,
)
from mmrl.objectives.loss import Loss
from mmrl.records.rollouts import Sampling
from mmrl.utils.errors import ConfigError
from tests.helpers import bare_prompt, bare_rollouts
from tests.mmrl.objectives.cases import assert_near, at_ratios, loss_and_gradient


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "gradient"),
    [
        (2, 1.25, -2.5, -2.5),
        (2, 1.5, -2.56, 0),
        (2, 0.5, -1, -1),
        (-2, 0.5, 1.6, 0),
        (-2, 2, 4, 4),
        (-2, 5, 6, 0),
    ],
)
def test_each_clip_by_hand(advantage, ratio, loss, gradient):
    whole = Loss(ClippedObjective(0.2, 0.28, 3), TokenMean(), [])
    found = loss_and_gradient(whole, *at_ratios([[ratio]], [advantage]))
    assert [value.item() for value in found] == pytest.approx([loss, gradient])


def test_the_weights_of_each_average():
    rollouts = bare_rollouts([[1, 1, 1], [1, 0, 0], [0, 0, 0]], sampling=Sampling(max_new_tokens=7))
    assert_near(TokenMean()(rollouts) * 4, [[1, 1, 1], [1, 0, 0], [0, 0, 0]])
    assert_near(SequenceMean()(rollouts) * 6, [[1, 1, 1], [3, 0, 0], [0, 0, 0]])
    assert_near(ConstantMean()(rollouts) * 14, [[1, 1, 1], [1, 0, 0], [0, 0, 0]])
    assert_near(ConstantMean(50)(rollouts) * 100, [[1, 1, 1], [1, 0, 0], [0, 0, 0]])


def two_groups(lengths):
    fields = {"prompts": [bare_prompt()] * 2, "group": torch.tensor([0, 0, 0, 1, 1, 1])}
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    return bare_rollouts(mask, advantage=torch.tensor([1, 0.5, -1.5, 1, -1, 0]), **fields)


def test_the_balanced_mean_by_hand():
    # The first group's two better completions share 2/3 among their 4 tokens. Every other side has one completion.
    rollouts = two_groups([1, 3, 5, 2, 4, 1])
    weights = torch.tensor([[2 / 12], [2 / 12], [1 / 15], [1 / 6], [1 / 12], [1 / 3]]) / 2
    assert_near(BalancedMean()(rollouts), weights * rollouts.completion_mask)


def test_the_balanced_mean_is_the_sequence_mean_when_each_sides_lengths_match():
    rollouts = two_groups([3, 3, 5, 2, 4, 1])
    assert_near(BalancedMean()(rollouts), SequenceMean()(rollouts))


def test_completions_that_were_truncated_leave_the_loss_and_its_divisor():
    logp, rollouts = at_ratios([[1, 1, 1], [1, 1, 0]], [-1, 1], truncated=torch.tensor([True, False]))
    rollouts.token_advantage, rollouts.signals["ref_logp"] = DropTruncatedCredit()(rollouts), logp + math.log(2)
    loss = Loss(ClippedObjective(), TokenMean(), [ReferenceKL(0.5)])
    assert_near(loss_and_gradient(loss, logp, rollouts)[1], [[0, 0, 0], [-0.75, -0.75, 0]])


@pytest.mark.parametrize(
    ("correction", "weights", "share"),
    [
        (TruncatedCorrection(), [[0.25, 2, 1.5], [0.8, 2, 0], [2, 0, 0]], 3),
        (TruncatedCorrection(2.1, "sequence"), [[2.1, 2.1, 2.1], [2, 2, 0], [2.1, 0, 0]], 4),
        (MaskedCorrection(), [[2.25, 2.25, 2.25], [2, 2, 0], [0, 0, 0]], 1),
        (MaskedCorrection(per="token"), [[0.25, 0, 1.5], [0.8, 2.5, 0], [0, 0, 0]], 2),
        (IcePop(), [[0, 0, 1.5], [0.8, 2.5, 0], [4, 0, 0]], 2),
    ],
)
def test_a_correction_weighs_the_clipped_loss_and_keeps_the_divisor(correction, weights, share):
    old_logp, rollouts = at_ratios([[0.25, 6, 1.5], [0.8, 2.5, 0], [4, 0, 0]], [1, -1, 1])
    rollouts.old_logp = old_logp
    ratios = torch.tensor([[1.1, 1.1, 1.1], [0.5, 1.1, 1], [1.1, 1, 1]])  # one token is clipped
    loss = Loss(ClippedObjective(), TokenMean(), [], correction)
    gradient = loss_and_gradient(loss, old_logp + ratios.log(), rollouts)[1]
    assert_near(6 * gradient, torch.tensor(weights) * torch.tensor([[-1.1] * 3, [0, 1.1, 0], [-1.1] * 3]))
    assert rollouts._tally.results()["train/corrected_share"] == pytest.approx(share / 6)


def test_a_huge_mismatch_stays_finite_and_under_the_cap():
    rollouts = bare_rollouts(torch.ones(2, 500), sampler_logp=torch.tensor([[-50.0], [50]]).repeat(1, 500))
    assert_near(TruncatedCorrection(per="sequence")(rollouts)[:, 0], [2, 0])
    assert_near(MaskedCorrection()(rollouts)[:, 0], [0, 0])


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({"estimator": "k1"}, [0, 1, -2, -30]),
        ({"estimator": "k2"}, [0, 0.5, 2, 450]),
        ({}, [0, 1 / math.e, math.e**2 - 3, 10]),
        ({"limit": 3, "cap": None}, [0, 1 / math.e, math.e**2 - 3, math.e**3 - 4]),
        ({"entropy_quantile": 0.5}, [0, 0, math.e**2 - 3, 0]),
    ],
)
def test_each_kl_estimator_by_hand(options, values):
    signals = {"ref_logp": torch.full((1, 4), -2.0), "entropy": torch.tensor([[1.0, 4, 2, 3]])}
    rollouts = bare_rollouts(torch.ones(1, 4), signals=signals)
    assert_near(ReferenceKL(**options)(torch.tensor([[-2.0, -1, -4, -32]]), rollouts), [values])


def test_the_expected_value_and_gradient_of_each_kl_estimator():
    logits, reference = torch.tensor([[0.5, 0.3, 0.2]]).log().requires_grad_(), torch.tensor([[0.1, 0.6, 0.3]]).log()
    logp, rollouts = logits.log_softmax(dim=1), bare_rollouts(torch.ones(1, 3), signals={"ref_logp": reference})
    reverse, forward = (logp.exp() * (logp - reference)).sum(), (reference.exp() * (reference - logp)).sum()
    k1, k2, k3 = (
        (logp.detach().exp() * ReferenceKL(estimator=name)(logp, rollouts)).sum() for name in ("k1", "k2", "k3")
    )

    def gradient(value):
        return torch.autograd.grad(value, logits, retain_graph=True)[0]

    assert [k1.item(), k3.item()] == pytest.approx([reverse.item()] * 2)
    assert_near(gradient(k1), [[0, 0, 0]])
    assert_near(gradient(k2), gradient(reverse))
    assert_near(gradient(k3), gradient(forward))


def test_an_objective_that_takes_its_own_mean_is_rejected():
    class Mean(Objective):
        def __call__(self, logp, rollouts):
            return -(logp * rollouts.token_advantage).mean()

    with pytest.raises(ConfigError, match=r"The objective Mean has shape \[\]. Return one value for each token"):
        loss_and_gradient(Loss(Mean(), TokenMean(), []), *at_ratios([[1, 1]], [1]))


def test_an_objective_that_returns_nothing_is_rejected():
    class Forgetful(Objective):
        def __call__(self, logp, rollouts):
            pass

    with pytest.raises(ConfigError, match="The objective Forgetful gave NoneType"):
        loss_and_gradient(Loss(Forgetful(), TokenMean(), []), *at_ratios([[1, 1]], [1]))
