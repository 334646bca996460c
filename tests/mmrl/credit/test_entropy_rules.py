"""The rules that read entropy and log-probs, without a model."""

import math

import pytest
import torch

from mmrl.credit import (
    A3POCredit,
    AEMCredit,
    EGSPOCredit,
    EMRLCredit,
    ERPOCredit,
    GRPOSCredit,
    GTPOCredit,
    PerplexityCredit,
    PositionCredit,
    R3RankingCredit,
    RLZVPCredit,
)
from mmrl.utils.masked import share_of
from tests.mmrl.credit.cases import assert_credit, case, random_case

HALF = math.sqrt(0.5)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_a_share_that_is_a_whole_number_is_not_rounded_past_it():
    assert share_of(torch.tensor([25, 26, 1]), 0.28, round_up=True).tolist() == [7, 8, 1]
    assert share_of(torch.tensor([100, 3]), 0.29, round_up=False).tolist() == [29, 1]


def test_rl_zvp_teaches_tied_groups_alone():
    rollouts = case(entropy=[[1, 3], [2], [1, 3], [2], [1], [3]], reward=[0, 0, 1, 1, 1, 0], group=[0, 0, 1, 1, 2, 2])
    assert_credit(RLZVPCredit()(rollouts), [[-0.2, 0], [0], [0.1, 0.3], [0.2], [HALF], [-HALF]])


def test_rl_zvp_is_not_misled_by_a_format_reward_or_by_completions_without_any():
    rollouts = case(entropy=[[1, 3]] * 4, reward=[0.1, 0.1, math.nan, math.nan], group=[0, 0, 1, 1])
    rollouts.accuracy = rollouts.reward - 0.1
    assert_credit(RLZVPCredit()(rollouts), [[-0.2, 0], [-0.2, 0], [0, 0], [0, 0]])


@pytest.mark.parametrize(("step", "factor"), [(0, 2), (100, 1.5), (200, 1), (999, 1)])
def test_a3po_scales_unlikely_good_tokens_and_likely_bad_ones_until_step_200(step, factor):
    rollouts = case(logp=[[-1, -3, -2, -0.5, -1]] * 2 + [[-1]], advantage=[1, -1, 2], step=step)
    assert_credit(A3POCredit()(rollouts), [[1, factor, 1, 1, 1], [-1, -1, -1, -factor, -1], [2 * factor]])


def test_a3po_takes_good_and_bad_from_the_rules_before_it():
    rollouts = case(logp=[[-1, -3, -2, -0.5, -1]] * 2, advantage=[0, 1])
    rollouts.token_advantage = torch.tensor([[1.0], [-1]]) * rollouts.completion_mask
    assert_credit(A3POCredit()(rollouts), [[1, 2, 1, 1, 1], [-1, -1, -1, -2, -1]])


def test_erpo_compares_tokens_within_a_bucket():
    # The entropies have mean 1 and std sqrt(4/3). The second bucket's log-ratios differ by rounding alone.
    signals = {"entropy": [[2, 0], [0, 2]], "logp": [[-1, -1], [-3, -1.00001]], "ref_logp": [[-2, -1], [-2, -1]]}
    found = ERPOCredit(buckets=2)(case(advantage=[1, -1], **signals))
    z = math.sqrt(3 / 4)
    assert_credit(found, [[1 + 0.1 * sigmoid(z) * HALF, 1], [-1 + 0.1 * sigmoid(-z) * HALF, -1]])


def test_erpo_does_nothing_in_a_tied_group_or_while_the_policy_is_the_reference():
    rollouts = random_case()
    found = ERPOCredit()(rollouts)
    assert not found[4:7].any()
    assert not torch.equal(found, rollouts.token_advantage)
    rollouts.signals["ref_logp"] = rollouts.signals["logp"]
    assert torch.equal(ERPOCredit()(rollouts), rollouts.token_advantage)


def test_egspo_weakens_all_but_the_most_uncertain_tokens():
    logp = [[math.log(p) for p in row] for row in ([0.5, 0.2, 0.9], [0.5])]
    rollouts = case(entropy=[[1, 3, 2], [0]], logp=logp, advantage=[2, -1])
    assert_credit(EGSPOCredit()(rollouts), [[0.5, 2, 0.18], [-1]])


def test_egspo_keeps_every_sign_and_with_all_tokens_is_the_base():
    rollouts = random_case()
    assert torch.equal(EGSPOCredit()(rollouts).sign(), rollouts.token_advantage.sign())
    assert torch.equal(EGSPOCredit(1.0)(rollouts), rollouts.token_advantage)


def test_aem_weights_have_mean_1_unless_the_entropies_are_close():
    rollouts = case(entropy=[[0.1, 0.3], [0.7], [], [0.2], [0.29]], group=[0, 0, 0, 1, 1])
    assert_credit(AEMCredit()(rollouts), [[1.4621] * 2, [0.5379], [], [1], [1]])


def test_aem_weights_fall_as_entropy_rises():
    weights = AEMCredit(2.0)(case(entropy=[[0.1], [0.5], [0.6], [2.0]]))[:, 0]
    assert (weights.diff() < 0).all()
    assert weights.mean() == pytest.approx(1)
    assert weights[0] / weights[-1] == pytest.approx(math.exp(2))


@pytest.mark.parametrize(("form", "expected"), [("token", [0, 3, -3]), ("sequence", [3, -1.5, -1.5])])
def test_em_rl_compares_certainty_with_the_other_completions_and_ignores_rewards(form, expected):
    signals = {"entropy": [[1, 2], [1], [5], [], [4]], "logp": [[-0.5, -0.5], [-4], [-4], [], [-1]]}
    rollouts = case(reward=[0, 0, 1, 1, 1], group=[0, 0, 0, 0, 1], **signals)
    assert_credit(EMRLCredit(form)(rollouts), [expected[:1] * 2, expected[1:2], expected[2:], [], [0]])


def z_scores(rows):
    flat = torch.tensor([value for row in rows for value in row])
    return [[float((value - flat.mean()) / flat.std()) for value in row] for row in rows]


def test_gtpo_shares_the_bonus_by_position_and_side():
    # At position 0 the correct completions have x = 1, 3 and the wrong ones x = 1, 1/4. At position 1 each is alone.
    rollouts = case(entropy=[[1, 5], [3], [1, 0], [4]], reward=[1, 1, 0, 0])
    assert_credit(GTPOCredit()(rollouts), z_scores([[1.05, 1.1], [1.15], [-1.16, -1.1], [-1.04]]))


def test_grpo_s_shapes_whole_completions():
    rollouts = case(entropy=[[0.5, 1.5], [3], [1], [4]], reward=[1, 1, 0, 0])
    first, *rest = z_scores([[1.05], [1.15], [-1.16], [-1.04]])
    assert_credit(GRPOSCredit()(rollouts), [first * 2, *rest])


def test_grpo_s_is_grpo_at_constant_entropy():
    rollouts = case(entropy=[[0.7] * length for length in (3, 1, 2, 5)], reward=[1, 0, 0, 0])
    torch.testing.assert_close(GRPOSCredit()(rollouts), rollouts.token_advantage, atol=1e-5, rtol=0)


@pytest.mark.parametrize("rule", [GTPOCredit(), GRPOSCredit()])
def test_a_one_sided_group_and_an_unscored_completion_get_nothing(rule):
    assert rule(random_case()).any(dim=1).tolist() == [1, 1, 1, 0, 0, 0, 0, 1, 0, 1]


def test_the_least_perplexed_completion_has_the_largest_factor_and_none_is_negative():
    rollouts = case(logp=[[-0.5, -1.5], [-2], [-3]], advantage=[1, -1, 2])
    assert_credit(PerplexityCredit()(rollouts), [[1.01] * 2, [-1], [1.98]])
    assert_credit(PerplexityCredit(3.0)(rollouts), [[4, 4], [-1], [0]])


def test_the_advantages_size_rises_along_a_completion():
    low, high = 0.1 * sigmoid(-7.5), 0.1 * sigmoid(7.5)
    found = PositionCredit()(case([3, 1, 2], advantage=[-1, 1, 0]))
    assert_credit(found, [[-1 - low, -1.05, -1 - high], [1 + high], [0, 0]])
    assert (PositionCredit()(case([40], advantage=[-0.3]))[0, :40].abs().diff() >= 0).all()


@pytest.mark.parametrize("cls", [PerplexityCredit, PositionCredit])
def test_shaping_waits_for_its_start_step(cls):
    before, after = random_case(step=4), random_case(step=5)
    assert torch.equal(cls(start_step=5)(before), before.token_advantage)
    assert not torch.equal(cls(start_step=5)(after), after.token_advantage)


def test_r3_ranks_a_peak_over_a_plateau():
    rollouts = case(entropy=[[2, 0, 0, 0, 0], [1] * 5], reward=[0, 0], truncated=[1, 1])
    assert R3RankingCredit().rewards(rollouts).tolist() == [0.5, 0]
    assert_credit(R3RankingCredit()(rollouts), [[HALF] * 5, [-HALF] * 5])


def test_r3_shares_tied_ranks_and_leaves_other_groups_alone():
    rollouts = case(
        entropy=[[2, 0, 0], [1, 1, 1], [1, 1, 1], [9], [2, 0], [1.5, 1.5], [1], [2], [1]],
        group=[0, 0, 0, 0, 1, 1, 1, 2, 2],
        reward=[0, 0, 0, 0.25, 0, 0, 1, 0, 0],
        truncated=[1, 1, 1, 0, 1, 1, 0, 1, 0],
    )
    found = R3RankingCredit()(rollouts)
    assert found[:4, :1].tolist() == [
        pytest.approx(row, abs=1e-4) for row in z_scores([[0.5], [0.125], [0.125], [0.25]])
    ]
    assert torch.equal(found[4:], rollouts.token_advantage[4:])
