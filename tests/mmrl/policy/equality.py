"""The check that two paths agree."""

import torch

from tests.helpers import flat, relative_error


def assert_paths_agree(shared, plain, rollouts):
    """Log-probs to 1e-4 and gradients to a relative 1e-4. Returns the names of the weights that got a gradient."""
    assert shared.path.shares_prefix
    assert not plain.path.shares_prefix
    weights = torch.randn(rollouts.completion_ids.shape, generator=torch.Generator().manual_seed(1))
    logps, gradients = [], []
    for policy in (shared, plain):
        logp = policy.score(rollouts).logp
        (logp * weights).sum().backward()
        logps.append(logp.detach())
        gradients.append({name: p.grad for name, p in policy.named_parameters() if p.grad is not None})
    torch.testing.assert_close(*logps, atol=1e-4, rtol=0)
    assert gradients[0].keys() == gradients[1].keys()
    # The vision encoder's gradient is checked by itself, or the language model's could drown it.
    for in_encoder in {"vis" in name for name in gradients[1]}:
        found, expected = (flat(g for name, g in each.items() if ("vis" in name) == in_encoder) for each in gradients)
        assert relative_error(found, expected) < 1e-4
    return list(gradients[0])
