"""The audit against values that are known exactly."""

import numpy as np
import pytest
import torch

from mmrl.audit import audit
from mmrl.audit.scores import Audited, Estimate, agreement, ceiling
from mmrl.credit import EGSPOCredit, MonteCarloCredit, PositionCredit, TEMPOCredit
from mmrl.records.rollouts import Sampling
from mmrl.signals.monte_carlo import prefix_values
from tests.helpers import fit, prepare, sample
from tests.mmrl.audit.toy import LENGTH, Exact, TrueCredit, toy_data, toy_module


@pytest.fixture(scope="module")
def toy(tiny):
    module = toy_module(tiny("llama"))
    return module, Exact(module.policy)


def test_the_estimates_converge_to_the_enumerated_values(toy):
    module, exact = toy
    errors = []
    for branches in (4, 256):
        report = audit(module, toy_data(5), [], completions=2, branches=branches, progress=False)
        prompts = prepare(module.policy, [each.sample for each in report.completions])
        ids = [module.policy.adapter.tokenizer.convert_tokens_to_ids(each.tokens) for each in report.completions]
        true = np.stack([exact.values(*each).numpy() for each in zip(prompts, ids, strict=True)])
        errors.append(
            np.sqrt(np.mean((np.stack([each.values.mean(axis=0) for each in report.completions]) - true) ** 2))
        )
        assert errors[-1] < 0.5 / branches**0.5  # the most that plain Monte Carlo could err by
    assert len(true) >= 4
    assert errors[0] > 4 * errors[1]


def test_true_credit_ranks_first_and_random_credit_scores_nothing(toy):
    module, exact = toy
    rules = {"true": TrueCredit(exact), "opposite": TrueCredit(exact, -1)}
    rules |= {type(rule).__name__: rule for rule in (EGSPOCredit(), PositionCredit(), TEMPOCredit())}
    report = audit(module, toy_data(16), rules, completions=2, progress=False)
    true, random, best = report.scores["true"], report.baselines["random"], report.baselines["ceiling"]
    first, second, *_, last = report.scores
    assert (first, last) == ("true", "opposite")
    assert true.rank_correlation.low > report.scores[second].rank_correlation.value
    assert true.top_fifth_share.value == max(each.top_fifth_share.value for each in report.scores.values())
    assert best.rank_correlation.low < true.rank_correlation.high < best.rank_correlation.high
    assert random.rank_correlation.low < 0 < random.rank_correlation.high < 0.4
    assert random.top_fifth_share.low < 0.2 < random.top_fifth_share.high
    assert report.baselines["even"].rank_correlation == Estimate(0, 0, 0)
    assert report.baselines["even"].top_fifth_share.value == pytest.approx(0.2)


def test_a_branch_that_follows_the_completion_counts_as_the_next_value():
    scores = torch.tensor([[0.0, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, torch.nan]])
    followed = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 0]]).bool()
    assert prefix_values(scores, followed, 1.0).tolist() == pytest.approx([(2 * 5 / 8 + 1) / 4, 5 / 8, 5 / 8, 1])


def of_steps(record, direction, steps, claimed, noise=0.0):
    return Audited(record, direction, np.cumsum([0, *steps]) + np.zeros((2, 1)) + noise, {"rule": np.array(claimed)})


def claimed(each):
    return each.claimed["rule"]


def test_the_scores_by_hand():
    right = of_steps(0, 1, [0.1, 0.5, -0.2, 0, 0.2], [1, 2, 1, 1, 2])  # two tokens share the one top place
    wrong = of_steps(1, -1, [-0.3, 0, 0, 0, -0.1], [-3, -1, -1, -1, -2])
    alone = agreement([right], claimed)
    assert alone.rank_correlation == Estimate(pytest.approx(7.5 / (7.5 * 10) ** 0.5), None, None)
    both = agreement([right, wrong], claimed)
    assert both.rank_correlation.value == pytest.approx(15.5 / (15.5 * 18) ** 0.5)
    margin = 12.706 * (0.3 / 0.4 - 0.35 / 0.6) / 2
    assert list(vars(both.top_fifth_share).values()) == pytest.approx([0.65, 0.65 - margin, 0.65 + margin], abs=1e-3)


def test_intervals_cover_though_a_records_completions_are_alike_and_neighbours_share_noise():
    stream, covered, trials = np.random.default_rng(0), np.zeros(2), 60
    for _ in range(trials):
        completions = []
        for record in range(8):
            steps, claim = stream.exponential(0.05, 10), stream.random(10)
            completions += [of_steps(record, 1, steps, claim, stream.normal(0, 0.02, (2, 11))) for _ in range(4)]
        scores = vars(agreement(completions, claimed)).values()
        covered += [each.low < null < each.high for each, null in zip(scores, (0, 0.2), strict=True)]
    assert (covered / trials).min() > 0.85


def test_noise_lowers_the_correlation_to_its_ceiling_and_leaves_the_share_alone():
    stream = np.random.default_rng(0)
    truths = [stream.exponential(0.05, 40) for _ in range(150)]
    noisy = [of_steps(n, 1, steps, steps, stream.normal(0, 0.06, (2, 41))) for n, steps in enumerate(truths)]
    exact = agreement([of_steps(n, 1, steps, steps) for n, steps in enumerate(truths)], claimed)
    found, best = agreement(noisy, claimed), ceiling(noisy)
    assert found.rank_correlation.value == pytest.approx(best.rank_correlation.value, abs=0.06)
    assert found.rank_correlation.value < 0.7
    assert found.top_fifth_share.value == pytest.approx(exact.top_fifth_share.value, abs=0.02)
    assert 0.2 < best.top_fifth_share.value < exact.top_fifth_share.value


def test_the_rule_gives_each_segment_its_change_in_value(toy):
    (module, exact), rule = toy, MonteCarloCredit(points=2, branches=200)
    prompts, sampling = prepare(module.policy, [sample("0?"), sample("1?")]), Sampling(3, 0.3, LENGTH, LENGTH)
    group, asked = module.sampler(module.policy, prompts, sampling), []
    group.completion_ids[:3] = torch.tensor([[41, 41, 42, 40, 40], [41, 40, 42, 40, 40], [42, 42, 40, 41, 40]])
    group.reward = torch.tensor([1.0, 0, 0, 1, 1, 1])
    group.set_advantage(module.advantage(group.reward, group.group))

    def continued(branches):
        asked.extend(branches)
        module.rewards(found := module.sampler.branch(module.policy, branches, sampling))
        return found

    group.signals["value_step"] = rule.needs[0].from_branches(group, continued)
    assert [len(each.start) for each in asked] == [1, 3] * 3  # and none for the tied group
    values = torch.stack([exact.values(prompts[0], ids) for ids in group.completion_ids[:3].tolist()]).float()
    values[:, 0] = torch.tensor([0, 0.5, 0.5])  # the mean of the other two rewards
    expected = values[:, [0, 1, 3, 5]].diff().repeat_interleave(torch.tensor([1, 2, 2]), dim=1)
    torch.testing.assert_close(rule(group)[:3] * 3**-0.5, expected, atol=0.1, rtol=0)
    assert not rule(group)[3:].any()


def test_a_run_trains_with_the_rule_and_logs_its_cost(tiny):
    module = toy_module(tiny("llama"), credit=MonteCarloCredit(1, 2), group_size=8)
    recorder = fit(module, 1, toy_data(1))
    steps = recorder.rollouts[0].signals["value_step"]
    assert steps[:, 1:3].diff().any()
    assert not steps[:, 2:].diff().any()
    assert recorder.metrics[0]["train/branch_tokens"] == 8 * 2 * 3
