"""The rules that read attention, hidden states, phrases or a second prompt, given their signals."""

import math

import pytest
import torch

from mmrl.credit import AnchorCredit, CoRTCredit, DelTACredit, FlowTracerCredit, HICRACredit, THRCredit, VERLCredit
from tests.mmrl.credit.cases import assert_credit, case


def test_weight_moves_from_anchors_to_explorers_and_has_mean_1():
    def credit(progress):
        return AnchorCredit(1 / math.log(2))(case(attention_entropy=[[0.2, 0.5, 0.8], [0.3]], progress=progress))

    assert_credit(credit(0), [[12 / 7, 6 / 7, 3 / 7], [1]])  # z is -1, 0 and 1
    assert_credit(credit(0.5), [[1, 1, 1], [1]])
    assert_credit(credit(1), [[3 / 7, 6 / 7, 12 / 7], [1]])


def test_flow_tracer_scales_the_top_tokens_that_carry_any_flow():
    flows = [[0.1, 0.6, 0.2, 0.3, 1, 0], [0, 0], [1, 0, 0]]
    found = FlowTracerCredit()(case(attention_flow=flows, advantage=[2, 1, -1]))
    assert_credit(found, [[2, 3, 2, 3, 3, 2], [1, 1], [-1.5, -1, -1]])


def test_hicra_gives_plans_more_praise_and_less_blame():
    assert_credit(HICRACredit()(case(in_phrase=[[1, 0], [1, 0]], advantage=[1, -1])), [[1.2, 1], [-0.8, -1]])


def test_delta_scales_by_its_weights():
    assert_credit(DelTACredit()(case(discriminant_weight=[[0.9, 1.1]], advantage=[-2])), [[-1.8, -2.2]])


@pytest.mark.parametrize("lean", [0.1, -0.1])
def test_thr_keeps_the_tokens_above_the_least_mean_of_a_correct_completion(lean):
    scores = [[5, -1, 2], [4, 4], [-3, 1.5], [0, 0], [-2, 0, 0.5], [0.1]]  # the thresholds are 2, none and 0
    rollouts = case(
        hidden_reward=scores, reward=[1, 1, 0, 0, 1, 0], group=[0, 0, 0, 1, 2, 2], advantage=[1, 1, -2, 3, 1, -1]
    )
    up, down = 1 + lean, 1 - lean
    assert_credit(THRCredit(lean)(rollouts), [[up, 0, 0], [up, up], [-2 * down, 0], [3, 3], [down, 0, up], [-up]])


@pytest.mark.parametrize(("step", "ramp"), [(0, 0), (25, 5 / 32), (50, 0.5), (100, 1), (300, 1)])
def test_cort_keeps_the_mean_and_equal_prompts_change_nothing(step, ramp):
    free = [[-1 - math.log(3), -1], [-1, -2]]  # the first contrast is 3/4 - 1/2
    rollouts = case(logp=[[-1, -1], [-1, -2]], logp_no_rubric=free, advantage=[2, -1], step=step)
    weight = 1 + 0.5 * ramp / 4
    assert_credit(CoRTCredit()(rollouts), [[4 * weight / (weight + 1), 4 / (weight + 1)], [-1, -1]])


def ranked(*answers, **fields):
    """Completions of two tokens, each given as its rank, velocity and acceleration."""
    names = ("effective_rank", "rank_velocity", "rank_acceleration")
    return case(**{name: [[each[k]] * 2 for each in answers] for k, name in enumerate(names)}, **fields)


@pytest.mark.parametrize("last_token_only", [False, True])
def test_verl_pays_from_the_second_rollout_and_at_most_half_the_advantage(last_token_only):
    rule = VERLCredit(last_token_only)
    assert_credit(rule(ranked((5, 1, -2), (15, 3, 0))), [[1, 1], [1, 1]])
    found = rule(ranked((15, 1, -0.5), (99, 9, -1), (99, 9, -1), (5, 1, 0), advantage=[4, -1, 0, 1]))
    share = 1 / (1 + math.exp(-1))  # against averages of 10, 2 and -1, the first completion is at 0.5, -0.5 and 0.5
    pairs = [(4, (2 * share - 1) * math.tanh(0.5)), (-1, 0.5), (0, 0), (1, 0)]
    assert_credit(found, [[given + bonus * (not last_token_only), given + bonus] for given, bonus in pairs])


def test_verls_averages_move_once_a_rollout_and_outlast_a_checkpoint():
    rule, resumed = VERLCredit(), VERLCredit()
    rule(ranked((10, 0, 0)))
    rule(ranked((14, 0, 0)))
    assert_credit(rule(ranked((11, 0, 0), (35, 0, 0), first_update=False))[:1], [[1 + math.tanh(0.1) / 2] * 2])
    resumed.load_state_dict(rule.state_dict())
    for each in (rule, resumed):  # 0.7 x 10 + 0.3 x 20
        assert_credit(each(ranked((19.5, 0, 0))), [[1 + math.tanh(0.5) / 2] * 2])
    assert torch.tensor(resumed.state_dict()["average"]).tolist() == [13, 0, 0]
