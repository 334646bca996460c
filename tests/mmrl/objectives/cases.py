"""Small off-policy batches, for the tests of objectives."""

import torch

from mmrl.objectives import TokenMean
from mmrl.objectives.loss import Loss
from tests.helpers import bare_rollouts


def loss_and_gradient(loss, logp, rollouts):
    logp = logp.clone().requires_grad_()
    value = loss(logp, rollouts, loss.aggregation(rollouts))["loss"]
    value.backward()
    return value.detach(), logp.grad


def own_loss(objective):
    """The objective under the average that it would get in GRPO."""
    return Loss(objective, objective.aggregation or TokenMean(), [])


def at_ratios(ratios, advantages, old=0.01, **fields):
    """Log-probs at these ratios to the old policy and the sampler, and their rollouts. 0 marks padding."""
    ratios = torch.tensor(ratios, dtype=torch.float32)
    mask = ratios > 0
    old_logp = torch.as_tensor(old).log() * mask
    fields = {"old_logp": old_logp, "sampler_logp": old_logp, **fields}
    rollouts = bare_rollouts(mask, advantage=torch.tensor(advantages, dtype=torch.float32), **fields)
    return old_logp + ratios.where(mask, 1).log(), rollouts


def token_losses(objective, logp, rollouts):
    """Each token's loss, and the gradient of their sum."""
    logp = logp.clone().requires_grad_()
    losses = objective(logp, rollouts) * rollouts.completion_mask
    return losses.detach(), torch.autograd.grad(losses.sum(), logp)[0]


def gradient_at(objective, ratios, advantages, **fields):
    return token_losses(objective, *at_ratios(ratios, advantages, **fields))[1]


def assert_near(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), atol=1e-5, rtol=1e-4)
