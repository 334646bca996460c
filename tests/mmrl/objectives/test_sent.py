import math
from types import SimpleNamespace

import torch

from mmrl.objectives import SENTLoss
from mmrl.objectives.sent import Certainty
from mmrl.signals import Models
from tests.helpers import bare_rollouts
from tests.mmrl.objectives.cases import assert_near, token_losses

# The mean log-prob is -2 and the mean advantage 0, so the covariances are [1, 1.5, -2.5] and [-1, -1, 2].
LOGP = torch.tensor([[-1, -0.5, -4.5, 0], [-1, -1, -4, 0]])
LEVELS = [[1, 2, 1, 0], [1, 0, 0, 0]]


def answers(advantage=(1.0, -1.0)):
    signals = {"entropy": torch.tensor([[1.0, 2, 3, 0], [1, 4, 5, 0]]), "logp": LOGP, "ref_logp": LOGP + math.log(2)}
    return bare_rollouts(LOGP < 0, advantage=torch.tensor(advantage), signals=signals)


def test_by_hand():
    # The token of highest covariance is uncertain, so the next one is marked, and the uncertain ones get no KL.
    rollouts = answers()
    rollouts.signals[Certainty.name] = Certainty(0.7, 2e-4)(rollouts, Models(None))
    assert_near(rollouts.signals[Certainty.name], LEVELS)
    losses, gradient = token_losses(SENTLoss(), LOGP, rollouts)
    assert_near(gradient, [[-0.5, -2, -0.5, 0], [-0.5, 0, 0, 0]])
    assert_near(losses, -gradient * (1 - math.log(2)))


def test_tokens_that_tie_in_entropy_stay_together_and_tied_groups_mark_none():
    assert_near(Certainty(0.1, 2e-4)(answers((0.0, 0.0)), Models(None)), [[1, 0, 0, 0], [1, 0, 0, 0]])


def test_ranks_choose_as_one_even_if_one_has_no_completions():
    parts, sent = [answers().select(rows) for rows in ([0], [], [1])], []
    for gather in (lambda own: sent.append(own) or [own], lambda own: sent):
        found = [Certainty(0.7, 2e-4)(part, Models(None, SimpleNamespace(gather=gather))) for part in parts]
    assert_near(torch.cat(found), LEVELS)
