import math

import pytest
import torch

from mmrl.objectives import TROLL, ClippedObjective
from mmrl.objectives.top_k_bins import CurrentBins, OldBins
from mmrl.objectives.troll import project
from mmrl.records.rollouts import Sampling
from mmrl.signals import Models
from tests.helpers import bare_rollouts, flat, make_policy, mixed_samples, prepare, random_answers, relative_error
from tests.mmrl.objectives.cases import assert_near


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def test_by_hand():
    # Halfway from (1/2, 1/2) to (9/10, 1/10) in logits lies (3/4, 1/4), and the radius is set to reach just there.
    radius = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    p = torch.tensor([[[0.9, 0.1], [0.6, 0.4]]]).log()
    old = torch.full((1, 2, 2, 2), 0.5).log()
    rollouts = bare_rollouts([[1, 1]], advantage=torch.tensor([2.0]), signals={"old_bins": old, "current_bins": p})
    pull = 0.9 * math.log(0.9 / 0.75) + 0.1 * math.log(0.1 / 0.25)
    # The second token is inside the region, where the loss is -A r.
    assert_near(TROLL(radius, alpha=3)(p[..., 0], rollouts), [[-2 * 1.5 + 3 * pull, -2 * 1.2]])


def test_the_projection_never_leaves_the_region_and_moves_nothing_inside_it():
    stream = torch.Generator().manual_seed(0)
    log_q = (3 * torch.randn(200, 7, generator=stream)).log_softmax(dim=1)
    log_p = (log_q + torch.logspace(-2, 1.5, 200)[:, None] * torch.randn(200, 7, generator=stream)).log_softmax(dim=1)
    log_pi, outside = project(log_p, log_q, 0.05)
    assert 50 < outside.sum() < 150
    assert_near(kl(log_pi, log_q)[outside], [0.05] * int(outside.sum()))
    assert_near(log_pi[~outside], log_p[~outside])


def test_the_gradient_through_the_root_is_the_numerical_one():
    stream = torch.Generator().manual_seed(0)
    log_q = torch.randn(6, 4, generator=stream).double().log_softmax(dim=1)
    logits = (log_q + torch.logspace(-2, 0.5, 6)[:, None] * torch.randn(6, 4, generator=stream)).requires_grad_()
    assert 0 < project(logits.log_softmax(dim=1), log_q, 0.05)[1].sum() < 6
    assert torch.autograd.gradcheck(lambda x: project(x.log_softmax(1), log_q, 0.05)[0], logits, eps=1e-3, atol=2e-3)


@pytest.fixture(scope="module")
def policy(tiny):
    return make_policy(tiny())


def answers(policy, temperature):
    fields = {"advantage": torch.tensor([1.0, -1, 0.5]), "sampling": Sampling(temperature=temperature)}
    rollouts = random_answers(prepare(policy, mixed_samples()[:2]), [[3, 5], [2]], **fields)
    rollouts.old_logp = policy.measure(rollouts).logp
    return rollouts


@pytest.mark.parametrize(("top_k", "temperature"), [(4, 1.0), (999, 1.0), (64, 0.15)])
def test_the_bins_are_a_distribution_with_the_sampled_token_first(policy, top_k, temperature):
    rollouts = answers(policy, temperature)
    mask = rollouts.completion_mask
    rollouts.signals["old_bins"] = OldBins(top_k)(rollouts, Models(policy))
    bins = rollouts.signals["old_bins"][mask][:, 0]
    assert_near(bins.exp().sum(dim=1), [1] * 10)
    assert_near(bins[:, 0], rollouts.old_logp[mask])
    assert_near(CurrentBins().with_gradient(rollouts, Models(policy))[mask], bins)
    used = (bins[:, 2:] > -80).sum(dim=1)
    assert used.max() <= top_k
    if temperature < 1:  # a few tokens hold nearly all the mass, and the others are pooled
        assert used.min() < 30
        assert bins[used < 60, 1].exp().max() < 2e-5


def test_inside_the_region_the_models_gradient_is_the_policy_gradient(policy):
    rollouts = answers(policy, 1.0)
    rollouts.signals["old_bins"] = OldBins(4)(rollouts, Models(policy))
    rollouts.signals["current_bins"] = CurrentBins().with_gradient(rollouts, Models(policy))
    logp, weights = policy.score(rollouts).logp, [p for p in policy.parameters() if p.requires_grad]
    found, expected = (
        flat(torch.autograd.grad(each(logp, rollouts)[rollouts.completion_mask].sum(), weights, retain_graph=True))
        for each in (TROLL(), ClippedObjective())
    )
    assert relative_error(found, expected) < 1e-4
