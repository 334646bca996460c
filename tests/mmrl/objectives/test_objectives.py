"""Each objective off-policy: a case worked by hand, and the property that defines it."""

import math
from dataclasses import replace

import pytest
import torch

from mmrl.objectives import (
    ASPO,
    CISPO,
    CPPO,
    DHPO,
    GSPO,
    KPO,
    WAPO,
    ClippedObjective,
    DivergenceWeighted,
    DrGRPO,
    MinPRO,
    SAOLoss,
    SearchSAPO,
    SoftSAPO,
    SpanRatio,
)
from mmrl.objectives.kpo import kalman_filter
from mmrl.records.rollouts import Sampling
from tests.helpers import bare_prompt
from tests.mmrl.objectives.cases import assert_near, at_ratios, gradient_at, loss_and_gradient, own_loss, token_losses

E = math.e


def drifted():
    """Ragged completions of both signs, whose ratios leave every clip's range."""
    stream = torch.Generator().manual_seed(0)
    mask = torch.arange(9) < torch.tensor([[9], [4], [1], [7], [6], [0], [2], [3]])
    ratios = (0.6 * torch.randn(8, 9, generator=stream)).exp() * mask
    return at_ratios(ratios.tolist(), [1, -0.5, 2, -1, 0.3, 1, -2, 1])


def assert_same(first, second):
    """On the drifted completions, where some tokens must be clipped and some not."""
    logp, rollouts = drifted()
    found, expected = (token_losses(objective, logp, rollouts) for objective in (first, second))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert 0 < (expected[1] != 0).sum() < rollouts.completion_mask.sum()


def test_ppo_stops_only_where_the_ratio_has_run_ahead():
    logp, rollouts = drifted()
    r, a = (logp - rollouts.old_logp).exp(), rollouts.token_advantage
    stopped = [(a > 0) & (r > 1.28), (a < 0) & (r < 0.8), (a < 0) & (r > 1.5)]
    assert all(each.any() for each in stopped)
    assert_near(token_losses(ClippedObjective(0.2, 0.28, 1.5), logp, rollouts)[1], -a * r * (sum(stopped) == 0))


def test_the_dual_clip_leaves_a_positive_advantage_alone():
    assert_near(gradient_at(ClippedObjective(0.2, 9, 3), [[5], [5]], [1, -1]), [[-5], [0]])


def test_clip_higher_keeps_a_token_that_the_plain_clip_stops():
    assert_near(gradient_at(ClippedObjective(0.2, 0.28), [[1.25]], [1]), [[-1.25]])
    assert_near(gradient_at(ClippedObjective(), [[1.25]], [1]), [[0]])


def test_the_clipped_share_counts_the_tokens_that_have_an_advantage():
    logp, rollouts = at_ratios([[2, 1, 1, 0.5], [2, 2, 2, 0]], [1, 0])
    ClippedObjective()(logp, rollouts)
    assert rollouts._tally.results() == {"train/clipped_share": 0.25}


def test_dr_grpo_divides_by_the_length_limit():
    logp, rollouts = at_ratios([[1.1, 2], [1, 0]], [1, -1], sampling=Sampling(max_new_tokens=10))
    assert_near(loss_and_gradient(own_loss(DrGRPO()), logp, rollouts)[0], (-1.1 - 1.2 + 1) / 20)


def test_an_completions_tokens_share_gspos_ratio_and_clip_together():
    # The geometric means are 1.1, 2, 2 and 0.5.
    logp, rollouts = at_ratios([[2.42, 0.5, 0], [4, 1, 2], [4, 1, 0], [1, 0.25, 0]], [1, 1, -1, -1])
    losses, gradient = token_losses(GSPO(0.2, 0.2), logp, rollouts)
    assert_near(losses, [[-1.1, -1.1, 0], [-1.2, -1.2, -1.2], [2, 2, 0], [0.8, 0.8, 0]])
    assert_near(gradient, [[-1.1, -1.1, 0], [0, 0, 0], [2, 2, 0], [0, 0, 0]])


def test_span_ratios_by_hand():
    assert_near(gradient_at(SpanRatio(2), [[2.42, 0.5, 4, 1, 0.9, 0]], [1]), [[-1.1, -1.1, 0, 0, -0.9, 0]])


def test_spans_run_from_ppo_to_gspo():
    assert_same(SpanRatio(1), ClippedObjective())
    assert_same(SpanRatio(9), GSPO(0.2, 0.2))


def test_cispo_caps_the_weight_and_never_stops():
    assert_near(gradient_at(CISPO(), [[0.1, 1.1, 50]] * 2, [2, -1]), [[-0.2, -2.2, -2.4], [0.1, 1.1, 1.2]])
    assert_near(gradient_at(CISPO(clip_low=0.5), [[0.1]], [2]), [[-1]])


def test_minpro_multiplies_by_the_least_ratio_before():
    ratios = [[0.5, 2, 1, 0], [2, 3, 1, 1], [0.5, 0, 0.25, 2]]  # the last has a masked token
    assert_near(
        gradient_at(MinPRO(), ratios, [1, 1, 1]), [[-0.5, -1, -0.5, 0], [-2, -5, -2, -1], [-0.5, 0, -0.125, -0.5]]
    )


def test_sao_drops_both_tails_whatever_the_sign():
    logp, rollouts = at_ratios([[0.6, 0.8, 5, 7]] * 2, [1, -2])
    rollouts.old_logp = logp  # its ratio is to the sampler
    assert_near(token_losses(SAOLoss(), logp, rollouts)[1], [[0, -0.8, -5, 0], [0, 1.6, 10, 0]])


def test_cppo_drops_a_token_after_a_drifted_prefix_unless_it_moves_back():
    # From 0.5, and with a budget of 0.04: a move of 0.1 passes until the prefix has overspent by more than 0.05.
    ratios = [[1, 1, 1.2], [1.28, 1, 1.2], [1.28, 1.28, 1.2], [1.28, 1.28, 0.2], [1.4, 1, 1.2]]
    found = gradient_at(CPPO(last_weight=1), ratios, [1] * 5, old=0.5)
    assert_near(found, [[-1, -1, -1.2], [-1.28, -1, 0], [-1.28, 0, 0], [-1.28, 0, -0.2], [0, -1, 0]])


def test_cppo_allows_a_later_token_more_and_measures_from_its_anchor():
    logp, rollouts = at_ratios([[0.64, 0, 0], [1, 1, 0.64]], [-1, -1], old=0.5)  # a move of 0.18, times 1 or 0.8
    rollouts.old_logp = logp
    assert_near(token_losses(CPPO(), logp, rollouts)[1], [[0, 0, 0], [1, 1, 0.64]])
    assert_near(token_losses(CPPO(anchor="old"), logp, rollouts)[1], [[1, 0, 0], [1, 1, 1]])


def test_aspo_turns_the_ratio_over_and_is_laxer_at_high_entropy():
    ratios = [[0.1, 0.5, 1.1, 1.3, 1.3], [5, 2, 0.9, 0.7, 0.7]]
    found = gradient_at(ASPO(), ratios, [2, -1], signals={"entropy": torch.arange(5.0).repeat(2, 1)})
    assert_near(found, [[-6, -4, -2 / 1.1, 0, -2 / 1.3], [3, 2, 0.9, 0, 0.7]])


def test_dhpo_mixes_the_two_clipped_ratios():
    # s = 1.1. The first token's own ratio is clipped at 1.28, which leaves it the completion's half of the gradient.
    logp, rollouts = at_ratios([[2.42, 0.5]], [1])
    losses, gradient = token_losses(DHPO(0.5), logp, rollouts)
    assert_near(losses, [[-(1.28 + 1.1) / 2, -(0.5 + 1.1) / 2]])
    assert_near(gradient, [[-1.1 / 2, -(0.5 + 1.1) / 2]])


def test_dhpo_gives_uncertain_tokens_their_own_ratio():
    entropy = torch.tensor([[1.0, 2, 5], [3, 3, 3]])  # w = 0, 0.25 and 1, and 0.5 where it is flat
    found = gradient_at(DHPO(), [[0.8, 1, 1.25]] * 2, [1, 1], signals={"entropy": entropy})
    assert_near(found, [[-1, -1, -1.25], [-0.9, -1, -1.125]])


def test_dhpo_runs_from_ppo_to_gspo():
    assert_same(DHPO(1), ClippedObjective(0.2, 0.28))
    assert_same(DHPO(0, sequence_clip_low=0.1, sequence_clip_high=0.05), GSPO(0.1, 0.05))


def test_kpo_by_hand():
    # With Q = V the gains are 1/2, 3/5 and 8/13, so x = 1, 0.4 and 1. The masked token is skipped.
    ratios, unclipped = [[E**2, 0, 1, E**1.375]], KPO(1, 1, math.inf, math.inf)
    assert_near(gradient_at(unclipped, ratios, [1]), [[-E, 0, -(E**0.4), -E]])
    assert_near(gradient_at(KPO(1, 1, 0.2, 1), ratios, [1]), [[0, 0, -(E**0.4), 0]])


@pytest.mark.parametrize("width", [1, 2, 3, 64, 1500])
def test_the_filter_is_the_recurrence_and_so_never_looks_ahead(width):
    z = torch.randn(width, generator=torch.Generator().manual_seed(width))
    x, p, expected = 0, 0, []
    for value in z.tolist():
        gain = (p + 1e-3) / (p + 1e-3 + 2)
        x, p = x + gain * (value - x), (1 - gain) * (p + 1e-3)
        expected.append(x)
    assert_near(kalman_filter(z[None], torch.ones(1, width, dtype=torch.bool), 1e-3, 2)[0], expected)


def test_kpo_with_much_process_noise_is_ppo():
    assert_same(KPO(1e9, 1, 0.2, 0.28), ClippedObjective(0.2, 0.28))


def test_wapo_learns_from_winners_alone_and_ignores_tied_groups():
    ratios, advantages = [[2, 20], [0.5, 1], [1, 0], [1, 1], [3, 1], [1, 0]], [0.5, -0.5, 1, -1, 0, 0]
    fields = {"prompts": [bare_prompt()] * 3, "group": torch.arange(6) // 2, "sampling": Sampling(2, 1, 5)}
    logp, rollouts = at_ratios(ratios, advantages, **fields)
    rollouts.old_logp = logp  # its ratio is to the sampler
    for rows in (range(6), range(4)):
        value, gradient = loss_and_gradient(own_loss(WAPO()), logp[rows], rollouts.select(rows))
        assert_near(value * 20, -(1 + 5 + 1))  # G L M = 2 x 5 x 2
        assert_near(gradient * 20, [[-1, 0], [0, 0], [-1, 0], [0, 0], [0, 0], [0, 0]][: len(rows)])


def test_search_sapo_pulls_back_a_good_token_that_has_collapsed():
    # Of 6 tokens, the 4 of the first two completions are guarded.
    logp, rollouts = at_ratios([[1e-4, 1.1, 1], [0.5, 0, 0], [0.9, 0.5, 0]], [1, 0, -1])
    value, gradient = loss_and_gradient(own_loss(SearchSAPO()), logp, rollouts)
    assert_near(value, (-1e-4 - 1.1 - 1 + 0.9 + 0.8) / 6 + 0.1 * math.log(2e4) / 4)
    assert_near(gradient, [[-0.1 / 4 - 1e-4 / 6, -1.1 / 6, -1 / 6], [-0.1 / 4, 0, 0], [0.9 / 6, 0, 0]])


def test_soft_sapo_by_hand():
    # At T (r - 1) = log 3 the sigmoid is 3/4, so g = -A r 4 (3/4)(1/4).
    up, down = 1 + math.log(3), 1 + math.log(3) / 2
    losses, gradient = token_losses(SoftSAPO(1, 2), *at_ratios([[up], [down]], [1, -1]))
    assert_near(losses, [[-3], [1.5]])
    assert_near(gradient, [[-0.75 * up], [0.75 * down]])


def test_soft_sapos_gradient_fades_and_never_stops():
    sizes = -gradient_at(SoftSAPO(), [torch.linspace(2.5, 12, 40).tolist()], [1])[0]
    assert (sizes.diff() < 0).all()
    assert 0 < sizes[-1] < 0.001


def test_divergence_weights_by_hand():
    # k3(1) = e - 2, and the slope makes the sigmoid 3/4 or 1/4 there.
    slope, inner = math.log(3) / (E - 2), ClippedObjective(1, 9)
    assert_near(gradient_at(DivergenceWeighted(inner, 0.4, slope), [[1, E]], [1]), [[-1, -1.1 * E]])
    assert_near(gradient_at(DivergenceWeighted(inner, 0.4, -slope), [[1, E]], [1]), [[-1, -0.9 * E]])
    logp, rollouts = at_ratios([[1, 1]], [1])
    rollouts.signals["ref_logp"] = logp - torch.tensor([0, 1])
    assert_near(token_losses(DivergenceWeighted(inner, 0.4, slope, "reference"), logp, rollouts)[1], [[-1, -1.1]])


@pytest.mark.parametrize("slope", [50, -50])
def test_divergence_weights_stay_within_half_the_strength(slope):
    logp, rollouts = drifted()
    mask = rollouts.completion_mask
    weights = (DivergenceWeighted(slope=slope)(logp, rollouts) / ClippedObjective()(logp, rollouts))[mask]
    assert (weights - 1).abs().max() == pytest.approx(0.15, abs=1e-5)


def test_wrapping_an_objective_keeps_its_average_and_its_anchor():
    logp, rollouts = at_ratios([[1, 1], [1, 0]], [1, -1], sampling=Sampling(2, 1, 5))
    rollouts = replace(rollouts, sampler_logp=logp - math.log(2))
    assert_near(loss_and_gradient(own_loss(DivergenceWeighted(WAPO())), logp, rollouts)[1], [[-0.2, -0.2], [0, 0]])
