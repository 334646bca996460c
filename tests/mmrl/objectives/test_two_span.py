import math
from types import SimpleNamespace

import pytest
import torch

from mmrl import GRPO
from mmrl.advantages import UnscaledAdvantage
from mmrl.credit import TwoSpanCredit
from mmrl.objectives import TwoSpanObjective
from mmrl.objectives.two_span import AfterReasoning
from mmrl.rewards import ExactAnswer, Format
from mmrl.signals import Models
from tests.mmrl.objectives.cases import assert_near, at_ratios, loss_and_gradient, own_loss
from tests.mmrl.rewards.helpers import BYTES, rollouts_of


@pytest.mark.parametrize(
    ("text", "reasoning", "final"),
    [
        ("ab</think>cd", 10, 3),
        ("</think>é</think>é!", 19, 3),
        ("a<answer>b</think><answer>c", 18, 10),
        ("ab<answer>c", 2, 10),
        ("<answer>c", 0, 10),
        ("ab</think>", 11, 0),
        ("no marks", 9, 0),
        ("", 1, 0),
    ],
)
def test_where_the_final_answer_starts(text, reasoning, final):
    # A token is a byte here, and a character is written by its last byte. The EOS token is counted too.
    models = Models(SimpleNamespace(adapter=SimpleNamespace(tokenizer=BYTES)))
    found = AfterReasoning()(rollouts_of([text, "x" * 40]), models)
    assert found[0].tolist() == [0] * reasoning + [1] * final + [0] * (41 - reasoning - final)


def test_the_loss_by_hand():
    final = torch.tensor([[0.0, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    ratios = [
        [1.1, 2, 2.1, 0.525],
        [0.9, 1, 0.81, 0],
        [1, 1, 1, 0],
        [0, 0, 0, 0],
    ]  # the final answers' are 1.05 and 0.9
    logp, rollouts = at_ratios(ratios, [1, -1, 3, 1], signals={"after_reasoning": final})
    value, gradient = loss_and_gradient(own_loss(TwoSpanObjective(0.2, 0.2, 0.05, 0.1)), logp, rollouts)
    assert_near(3 * value, -(1.1 + 1.2) / 2 - 1.05 + 0.9 + 0.95 - 3)
    assert_near(3 * gradient, [[-0.55, 0, -0.525, -0.525], [0.9, 0, 0, 0], [-1, -1, -1, 0], [0, 0, 0, 0]])


def scored(answer_rewards):
    rewards = {"format": [1, 0, 0.5], "exact_answer": answer_rewards, "exact_answer/logged": [9, 0, 0]}
    final = torch.tensor([[0.0, 0, 1]] * 3)
    rewards = {name: torch.tensor(values, dtype=torch.float32) for name, values in rewards.items()}
    return at_ratios([[1.1, 0.9, 1]] * 3, [0, 0, 0], rewards=rewards, signals={"after_reasoning": final})


def test_each_span_has_the_runs_advantage_of_its_own_weighted_rewards():
    rule = TwoSpanCredit()
    rule.check(GRPO("unused", rewards=[ExactAnswer(), Format(weight=4)], credit=rule, advantage=UnscaledAdvantage()))
    assert_near(rule(scored([0, 1, math.nan])[1]), [[2, 2, -0.5], [-2, -2, 0.5], [0, 0, 0]])


def test_the_final_answers_reward_never_reaches_the_reasoning():
    def gradient(answer_rewards):
        logp, rollouts = scored(answer_rewards)
        rollouts.token_advantage = TwoSpanCredit()(rollouts)
        return loss_and_gradient(own_loss(TwoSpanObjective()), logp, rollouts)[1]

    first, second = gradient([1, 0, 0]), gradient([0, 1, 1])
    assert first[:2].all()
    assert_near(first, second * torch.tensor([1, 1, -1]))
