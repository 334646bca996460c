"""Video-KTR, VPPO, PGPO and Perceval, without a model."""

import math

import pytest
import torch

from mmrl import PGPO, VPPO, VideoKTR
from mmrl.credit import PercevalCredit, PGPOCredit, VideoKTRCredit, VPPOCredit
from tests.helpers import assert_golden, bare_prompt, bare_rollouts, golden_cases


def golden_rollouts(given, view):
    signals = {"logp": given["logp"], f"logp_{view}": given["logp_masked"]}
    video = given.get("logp_shuffled") is not None
    if "entropy" in given:
        shuffled = given["logp_shuffled" if video else "logp"]
        signals |= {"entropy": given["entropy"], "ref_logp": given["logp_ref"], "logp_shuffled": shuffled}
    fields = {"advantage": given["advantages"], "old_logp": given["logp"], "prompts": [bare_prompt(has_order=video)]}
    return bare_rollouts(given["mask"], signals=signals, **fields)


def assert_credit_loss_and_gradient(module, rollouts, expected):
    rollouts.token_advantage = module.credit[0](rollouts)
    assert_golden(rollouts.token_advantage, expected["token_advantages"])
    weights = module.loss.aggregation(rollouts)
    for size in (1, 3, len(rollouts)):
        logp = rollouts.old_logp.clone().requires_grad_()
        batches = [rows.tolist() for rows in torch.arange(len(rollouts)).split(size)]
        loss = sum(module.loss(logp[rows], rollouts.select(rows), weights[rows])["loss"] for rows in batches)
        loss.backward()
        assert_golden(loss, expected["loss"])
        assert_golden(logp.grad, expected["loss_grad_logp"])


def test_golden_video_ktr():
    for params, given, expected in golden_cases("video_ktr"):
        ratios = {name: value for name, value in params.items() if name.endswith("_ratio")}
        module = VideoKTR("unused", kl_coef=params["kl_beta"], **ratios)
        rollouts = golden_rollouts(given, "hidden")
        for name, chosen in module.credit[0].chosen(rollouts).items():
            wanted = expected[f"{name}_mask"]
            assert torch.equal(chosen, torch.zeros_like(chosen) if wanted is None else wanted.bool())
        assert_credit_loss_and_gradient(module, rollouts, expected)
        assert torch.equal(rollouts.loss_mask, expected["token_mask"].bool())


def test_golden_vppo():
    for params, given, expected in golden_cases("vppo"):
        module, rollouts = VPPO("unused", **params), golden_rollouts(given, "blackened")
        (rule,) = module.credit
        assert_golden(rule.dependence(rollouts), expected["visual_dependency"])
        assert_golden(rule.scale(rollouts), expected["response_scale"])
        assert torch.equal(rule.kept(rollouts), expected["token_mask"].bool())
        assert_credit_loss_and_gradient(module, rollouts, expected)


def test_golden_pgpo():
    for params, given, expected in golden_cases("pgpo"):
        module, rollouts = PGPO("unused", **params), golden_rollouts(given, "hidden")
        (rule,) = module.credit
        assert_golden(rule.dependence(rollouts), expected["visual_dependency"])
        assert_golden(rule.importance(rollouts), expected["normalized_dependency"])
        assert_golden(rule.weights(rollouts), expected["token_weights"])
        assert_credit_loss_and_gradient(module, rollouts, expected)


def with_kl(name, values, **fields):
    values = torch.tensor(values)
    return bare_rollouts(values >= 0, advantage=torch.ones(len(values)), signals={name: values}, **fields)


def test_pgpo_by_hand():
    # Importance is 0, 0.25, 0.75 and 1, so the gates are 0, 0.5, 2 and 3.
    rollouts = with_kl("kl_hidden", [[math.expm1(x) for x in (0, 0.5, 1.5, 2)]])
    assert PGPOCredit(0.5, 2, exact_kl=True)(rollouts)[0].tolist() == pytest.approx([0, 2 / 5.5, 8 / 5.5, 12 / 5.5])


def test_vppo_by_hand():
    # The means are 1 and 3, so the scales are 0.8 and 1.2. The third completion is to text, and enters no statistic.
    fields = {"prompts": [bare_prompt(), bare_prompt(False)], "group": torch.tensor([0, 0, 1])}
    rollouts = with_kl("kl_blackened", [[1.0, 1, 1], [2, 4, -1], [9, 0, 0]], **fields)
    expected = torch.tensor([[0.8, 0.8, 0], [0, 1.2, 0], [1, 1, 1]])
    torch.testing.assert_close(VPPOCredit(0.5, 0.8, exact_kl=True)(rollouts), expected)


def test_vppo_keeps_exactly_three_of_ten():
    assert VPPOCredit(0.3, exact_kl=True).kept(with_kl("kl_blackened", [[1.0] * 10])).sum() == 3


def test_video_ktr_pools_within_a_prompt_and_counts_a_completion_without_key_tokens():
    fields = {"prompts": [bare_prompt(), bare_prompt(), bare_prompt(False)], "group": torch.tensor([0, 0, 1, 2])}
    rollouts = with_kl("entropy", [[1.0, 2], [3, 4], [0.1, 0.2], [1, 2]], **fields)
    module = VideoKTR("unused", entropy_ratio=0.5, visual_ratio=0, temporal_ratio=0)
    assert module.credit[0](rollouts).tolist() == [[0, 0], [1, 1], [0, 1], [1, 1]]
    assert module.loss.aggregation(rollouts).tolist() == [[0, 0], [0.125, 0.125], [0, 0.25], [0.125, 0.125]]
    assert module.credit[0].needs == ("entropy",)


def test_rounding_does_not_break_a_tie_at_video_ktrs_threshold():
    entropy = torch.tensor([[4.0, 1, 2], [4 - 5e-7, 3, 1]])
    rollouts = bare_rollouts(torch.ones(2, 3), signals={"entropy": entropy})
    assert VideoKTRCredit(0.1, 0, 0).chosen(rollouts)["entropy"].tolist() == [[1, 0, 0], [1, 0, 0]]


def test_video_ktr_skips_the_temporal_score_without_an_order():
    signals = {"logp": torch.zeros(2, 3), "logp_shuffled": torch.tensor([[0.0, -1, 1], [0, 0, 0]])}
    prompts = [bare_prompt(has_order=True), bare_prompt()]
    rollouts = bare_rollouts(torch.ones(2, 3), signals=signals, prompts=prompts, group=torch.arange(2))
    assert VideoKTRCredit(0, 0, 0.2).chosen(rollouts)["temporal"].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_perceval_by_hand():
    flags = {"span_judge": torch.tensor([[0.0, -1], [-1, 0], [-1, -1]])}
    rollouts = bare_rollouts(torch.ones(3, 2), advantage=torch.tensor([2.0, -1, 0]), token_rewards=flags)
    torch.testing.assert_close(PercevalCredit()(rollouts), torch.tensor([[2, 1.8], [-1.1, -1], [0, 0]]))
