"""The rules that read token ids or a reward's token scores, without a model."""

import math
from dataclasses import replace

import pytest
import torch

from mmrl.credit import FSPOCredit, REDCredit, RTTCredit, SGRPOCredit, TEMPOCredit, TSPMOCredit
from mmrl.credit.prefix_tree import value_steps
from mmrl.objectives import ClippedObjective, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.records.rollouts import Sampling
from tests.mmrl.credit.cases import assert_credit, case, random_case


def test_tempo_adds_the_change_in_a_prefixs_value():
    rollouts = case(ids=["ab", "ac", "d"], reward=[1, 0, 0])
    assert_credit(value_steps(rollouts)[0], [[1 / 6, 1 / 2], [1 / 6, -1 / 2], [-1 / 3]])
    assert_credit(TEMPOCredit()(rollouts) * math.sqrt(1 / 3), [[5 / 6, 7 / 6], [-1 / 6, -5 / 6], [-2 / 3]])


@pytest.mark.parametrize("seed", range(3))
def test_the_steps_are_those_of_a_tree_built_the_long_way(seed):
    rollouts = random_case(seed)
    answers = [ids[:length].tolist() for ids, length in zip(rollouts.completion_ids, rollouts.lengths, strict=True)]

    def value(row, length):
        same = torch.tensor([answer[:length] == answers[row][:length] for answer in answers])
        return float(rollouts.reward[same & (rollouts.group == rollouts.group[row])].nanmean())

    expected = [[value(row, t + 1) - value(row, t) for t in range(len(ids))] for row, ids in enumerate(answers)]
    expected[8] = [0] * 8  # no reward applies to it
    assert_credit(value_steps(rollouts)[0], expected)
    assert not TEMPOCredit()(rollouts)[4:7].any()


def test_t_spmo_counts_each_pair_once_and_has_no_gradient_after_a_completion_parts():
    rollouts = case(ids=["abx", "acx", "dxx"], reward=[1, 0, 0])
    rollouts.token_advantage = TSPMOCredit()(rollouts)
    logp = rollouts.old_logp.clone().requires_grad_()
    Loss(ClippedObjective(), TokenMean(), [])(logp, rollouts, TokenMean()(rollouts))["loss"].backward()
    assert_credit(-8 * logp.grad, [[1 / 6, 1 / 2, 0], [0, -1 / 2, 0], [-1 / 3, 0, 0]])


def kept_by(rule, rollouts):
    rollouts = replace(rollouts)
    advantage = rule(rollouts)
    assert torch.equal(advantage, rollouts.token_advantage * rollouts.loss_mask)
    return rollouts.loss_mask


def test_s_grpo_keeps_the_first_tokens_and_draws_the_rest_up_to_a_limit():
    assert kept_by(SGRPOCredit(1, 1.0, 3), case([4, 2])).tolist() == [[1, 1, 1, 0, 0], [1, 1, 0, 0, 0]]
    kept = kept_by(SGRPOCredit(probability=0.3), case([600] * 20))
    assert kept[:, :16].all()
    assert kept.sum(dim=1).tolist() == [100] * 20
    assert kept[:, 16:200].float().mean() == pytest.approx(0.3, abs=0.03)
    assert len(kept.unique(dim=0)) == 20


def test_s_grpos_draw_follows_the_seed_and_not_the_batch():
    rule, rollouts = SGRPOCredit(1), random_case()
    assert torch.equal(kept_by(rule, rollouts)[4:7], kept_by(rule, rollouts.select([4, 5, 6])))
    assert not torch.equal(kept_by(rule, rollouts), kept_by(rule, replace(rollouts, sampling=Sampling(seed=1))))


def test_s_grpo_is_grpo_on_short_completions():
    assert torch.equal(kept_by(SGRPOCredit(), random_case()), random_case().completion_mask)


def test_rtt_averages_over_each_completions_own_criteria():
    scores = {
        "rubric/a": [[1, 0], [0.9, 0.1], [0, 0]],
        "rubric/b": [[-0.3, -0.3], [0, 0], [0, 0]],
        "rubric_two/a": [[0, 1]] * 3,
    }
    assert_credit(RTTCredit()(case(scores=scores, advantage=[1, 0, -1])), [[1.25, 0.75], [0.5, -0.5], [-1, -1]])
    assert_credit(RTTCredit()(case([2])), [[1, 1]])


def test_rtt_keeps_the_mean_and_flipping_a_verdict_negates_its_term():
    relevance = [0.1, 0.7, 0.2, 0.9, 0.4]
    met, unmet = (RTTCredit()(case(scores={"rubric": [[s * q for q in relevance]]}))[0, :5] - 1 for s in (1, -1))
    assert met.mean() == pytest.approx(0, abs=1e-6)
    assert met.std(correction=0) == pytest.approx(0.5, abs=1e-4)
    torch.testing.assert_close(unmet, -met)
    assert RTTCredit()(case(scores={"rubric": [[0.1] * 37]}))[0, :37].tolist() == [1] * 37


def test_fspo_keeps_the_size_and_takes_the_verdicts_sign():
    rollouts = case(scores={"factuality": [[1, -0.2, 0]] * 3}, advantage=[2, -2, 0])
    assert_credit(FSPOCredit()(rollouts), [[2, -2, 2], [2, -2, -2], [0, 0, 0]])


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_red_gives_each_token_the_reward_still_to_come(share):
    start, steps = 0.5, [[1, -0.5, 2], [-1, 0.5], [1.5]]
    totals = [start + sum(row) for row in steps]  # 3, 0 and 2
    expected = []
    for total, row in zip(totals, steps, strict=True):
        rewards = [share * step for step in row]
        rewards[-1] += (1 - share) * total
        assert sum(rewards) == pytest.approx(total - share * start)
        expected.append([(sum(rewards[t:]) - (5 / 3 - share * start)) / math.sqrt(7 / 3) for t in range(len(row))])
    rollouts = case(scores={"reward_model": steps}, reward=totals)
    found = REDCredit(share)(rollouts)
    assert_credit(found, expected)
    assert torch.equal(found, rollouts.token_advantage) == (share == 0)


def test_red_gives_a_tied_group_nothing():
    assert not REDCredit()(case(scores={"reward_model": [[1, 0], [0, 1]]}, reward=[1, 1])).any()
