"""PEPO, Video-KTR, VPPO and PGPO at their defaults, from rewards to the gradient, against values worked by hand.

Each has one group: a correct completion of three tokens and a wrong one of two. The rewards 1 and 0 have the mean 0.5
and the std sqrt(0.5), so the advantages are A and -A. Every ratio is 1, so a token's policy loss is minus its credit,
and so is the gradient of that for its log-prob. With k3(x) = exp(x) - x - 1:

    k3(-ln 2) = 0.193147    k3(ln 2) = 0.306853    k3(-ln 4) = 0.636294

The reference model finds every token twice as likely, so the KL term is k3(ln 2), with a gradient of 1 - 2 = -1.
"""

import math

import pytest
import torch

from mmrl import PEPO, PGPO, VPPO, VideoKTR
from mmrl.policy.similarity import SimilarityMeter
from tests.helpers import bare_prompt, bare_rollouts

A, LN2, LOGP, KL = math.sqrt(0.5), math.log(2), -3.0, 0.306853
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()


def per_token(values):
    return torch.zeros(MASK.shape).masked_scatter(MASK, torch.tensor(values, dtype=torch.float32))


def moved(changes):
    """Log-probs that differ from the policy's by so much."""
    return [LOGP + change for change in changes]


def step(cls, **signals):
    """The five tokens' credit, the loss, and its gradient for their log-probs, halfway through a run."""
    module, logp = cls("unused"), per_token([LOGP] * 5)
    signals |= {"logp": [LOGP] * 5, "ref_logp": moved([LN2] * 5)}
    rollouts = bare_rollouts(
        MASK,
        prompts=[bare_prompt(has_order=True)],
        old_logp=logp.clone(),
        signals={name: per_token(values) for name, values in signals.items()},
        progress=0.5,
    )
    rollouts.set_advantage(module.advantage(torch.tensor([1.0, 0]), rollouts.group))
    (rule,) = module.credit
    rollouts.token_advantage = rule(rollouts)
    loss = module.loss(logp.requires_grad_(), rollouts, module.loss.aggregation(rollouts))["loss"]
    loss.backward()
    assert not logp.grad[~MASK].any()
    return rollouts.token_advantage[MASK].tolist(), loss.item(), logp.grad[MASK].tolist()


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_pepo():
    credit, loss, gradient = step(PEPO, visual_similarity=[0.2, 0.5, 0.8, 0.4, 0.4], entropy=[1, 3, 2, 1, 2])
    # similarity, scaled from 0 to 1     0         0.5       1         | 0         0
    # entropy, likewise                  0         1         0.5       | 0         1
    # x, their sum minus its mean        -1        0.5       0.5       | -0.5      0.5
    # gate = 1 + 0.05 tanh(x)            0.961920  1.023106  1.023106  | 0.976894  1.023106
    # similarity * gate / 1.8            0.106880  0.284196  0.454714  | 0.217088  0.227357
    # w = length * softmax               0.831024  0.992249  1.176727  | 0.994865  1.005135
    # Halfway through the run the factor is (1 + w) / 2.
    expected = [0.915512 * A, 0.996125 * A, 1.088364 * A, -0.997433 * A, -1.002567 * A]
    assert credit == near(expected)
    # Each completion weighs 1/2, and keeps its mean credit, so A and -A cancel. kl_coef is 0.001.
    assert loss == near(0.001 * KL)
    assert gradient == near([-(each + 0.001) / n for each, n in zip(expected, [6, 6, 6, 4, 4], strict=True)])


def test_pepos_visual_similarity():
    # Two vision tokens, a token of text and a completion's token. Its cosines to the two are 0.6 and 0.8 in the
    # first layer, and 1 and -0.6 in the second.
    meter = SimilarityMeter(1)
    meter.start(torch.tensor([0, 0, -1, -1]), torch.tensor([-1, -1, -1, 0]), torch.device("cpu"))
    meter.observe(torch.tensor([[2.0, 0], [0, 7], [9, 9], [3, 4]]))
    meter.observe(torch.tensor([[5.0, 0], [-3, 4], [9, 9], [2, 0]]))
    assert meter.result().tolist() == near([(0.6 + 0.8 + 1 - 0.6) / 4])


def test_video_ktr():
    credit, loss, gradient = step(
        VideoKTR,
        entropy=[3, 1, 1, 2, 1],
        logp_hidden=moved([0, 2.5, -2, -1, 0]),
        logp_shuffled=moved([0, -0.5, 0, 0, -1]),
    )
    # A threshold is the 0.8 quantile of the group's five scores: a fifth of the way from the second to the highest.
    # entropy                  3  1     1  | 2  1    2.2, which chooses the first token
    # fall without the frames  0  -2.5  2  | 1  0    1.2, the third
    # fall when shuffled       0  0.5   0  | 0  1    0.6, the last
    a = 0.5 / (A + 1e-4)
    assert credit == near([a, 0, a, 0, -a])
    # Each completion weighs 1/2, shared among its key tokens, and only those have the KL term, at 0.04.
    assert loss == near(0.04 * KL)
    assert gradient == near([-(a + 0.04) / 4, 0, -(a + 0.04) / 4, 0, (a - 0.04) / 2])


def test_vppo():
    credit, loss, gradient = step(VPPO, logp_blackened=moved([0, -2 * LN2, -LN2, -LN2, LN2]))
    # dependence = k3     0  0.636294  0.193147  | 0.193147  0.306853
    # The top 40%, rounded up, are two tokens and one. The means, 0.276480 and 0.25, scale to 1 and 0, whose mean is
    # 0.5. So the completions' factors are 0.9 + 0.1 * 1 / 0.5 = 1.1, and 0.9.
    expected = [0, 1.1 * A, 1.1 * A, 0, -0.9 * A]
    assert credit == near(expected)
    # All five tokens stay in the mean, and each has the term -0.06 logp.
    assert loss == near(-(2.2 - 0.9) * A / 5 + 0.06 * 3)
    assert gradient == near([-(each + 0.06) / 5 for each in expected])


def test_pgpo():
    credit, loss, gradient = step(PGPO, logp_hidden=moved([0, -LN2, -2 * LN2, LN2, 0]))
    # dependence = k3                                0  0.193147  0.636294  | 0.306853  0
    # ln(1 + dependence)                             0  0.176595  0.492434  | 0.267622  0
    # x, that scaled from 0 to 1                     0  0.358616  1         | 1         0
    # x / 0.4 below 0.4, else 1 + 2 (x - 0.4) / 0.6  0  0.896540  3         | 3         0
    # scaled to mean 1                               0  0.690259  2.309741  | 2         0
    expected = [0, 0.690259 * A, 2.309741 * A, -2 * A, 0]
    assert credit == near(expected)
    assert loss == near(-(3 - 2) * A / 5)
    assert gradient == near([-each / 5 for each in expected])
