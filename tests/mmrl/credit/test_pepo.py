import math

import pytest
import torch

from mmrl import PEPO
from mmrl.credit import PEPOCredit
from mmrl.objectives import SequenceMean, TokenMean
from mmrl.policy.similarity import SimilarityMeter
from tests.helpers import assert_golden, bare_prompt, bare_rollouts, golden_cases


def test_golden_credit_loss_and_gradient():
    for params, given, expected in golden_cases("pepo"):
        module = PEPO(
            "unused",
            gate_alpha=params["gate_alpha"],
            gate_temperature=params["gate_temperature"],
            kl_coef=params["kl_beta"],
            aggregation={"sequence_mean": SequenceMean(), "token_mean": TokenMean()}[params["loss_aggregation"]],
        )
        rollouts = bare_rollouts(
            given["mask"],
            advantage=given["advantages"],
            old_logp=given["logp"],
            progress=params["step"] / max(1, params["total_steps"]),
            signals={"ref_logp": given["logp_ref"], **{name: given[name] for name in PEPOCredit.needs}},
        )
        (rule,) = module.credit
        assert_golden(rule.weights(rollouts), expected["token_weights"])
        rollouts.token_advantage = rule(rollouts)
        assert_golden(rollouts.token_advantage, expected["token_advantages"])
        logp = given["logp"].clone().requires_grad_()
        loss = module.loss(logp, rollouts, module.loss.aggregation(rollouts))["loss"]
        loss.backward()
        assert_golden(loss, expected["loss"])
        assert_golden(logp.grad, expected["loss_grad_logp"])


def test_golden_similarity():
    for _, given, _ in golden_cases("pepo"):
        mask, vision = given["mask"].bool(), given["vision_mask"].bool()
        answers = torch.nn.functional.pad(mask, (vision.shape[1] - mask.shape[1], 0))
        owner = torch.arange(len(mask))[:, None]
        meter = SimilarityMeter(len(mask))
        meter.start(*(torch.where(each, owner, -1).flatten() for each in (vision, answers)), mask.device)
        for hidden in given["hidden_states"]:
            meter.observe(hidden)
        assert_golden(meter.result(), given["visual_similarity"][mask])


def test_a_hand_worked_completion():
    # The scaled sums are 0 and 2, so the gates are 1 -+ 0.5 tanh(1), and only the second similarity is not 0.
    signals = {"visual_similarity": torch.tensor([[0.0, 0.6]]), "entropy": torch.tensor([[1.0, 3.0]])}
    rollouts = bare_rollouts([[1, 1]], advantage=torch.tensor([-2.0]), signals=signals, progress=0.25)
    second = 2 / (1 + math.exp(-0.6 * (1 + 0.5 * math.tanh(1)) / 2))
    expected = [-2 * (0.75 + 0.25 * weight) for weight in (2 - second, second)]
    assert PEPOCredit(0.5, 2.0)(rollouts)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_it_moves_credit_within_a_completion_and_leaves_text_only_and_empty_completions_alone(seed):
    torch.manual_seed(seed)
    mask = torch.arange(7) < torch.tensor([[7], [4], [1], [0], [5]])
    signals = {"visual_similarity": torch.randn(5, 7), "entropy": torch.rand(5, 7)}
    fields = {"prompts": [bare_prompt(), bare_prompt(False)], "group": torch.tensor([0, 0, 0, 0, 1]), "progress": 1.0}
    rollouts = bare_rollouts(mask, advantage=torch.randn(5), signals=signals, **fields)
    credit = PEPOCredit()(rollouts)
    torch.testing.assert_close(credit.sum(1), rollouts.token_advantage.sum(1))
    torch.testing.assert_close(credit[2:], rollouts.token_advantage[2:])
    assert credit[0].std() > 0
    rollouts.signals = {name: values.where(mask, 1e6) for name, values in signals.items()}
    assert torch.equal(PEPOCredit()(rollouts), credit)
