"""The Monte Carlo estimate of a completion's value before each of its tokens."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.branches import Branch
from mmrl.signals.monte_carlo import prefix_values
from mmrl.utils.seeds import derive_seed

# The most completions that one call of the sampler returns, which bounds the host's memory.
_ROWS = 4096


def token_values(
    prompt: Prompt,
    ids: Sequence[int],
    outcome: float,
    branches: int,
    seed: int,
    branch: Callable[[Sequence[Branch]], Rollouts],
    judge: Callable[[Rollouts], Float[Tensor, "batch"]],
) -> Float[Tensor, "2 token+1"]:
    """Two independent estimates, each from half of the branches.

    Each branch first draws one token. It goes on only if that is not the completion's own, since ``prefix_values``
    has no use for its score otherwise.
    """
    scores = torch.zeros(len(ids), branches, dtype=torch.float64)
    followed = torch.ones_like(scores, dtype=torch.bool)
    size = max(1, _ROWS // branches)
    for cuts in (range(len(ids))[first : first + size] for first in range(0, len(ids), size)):
        opened = branch([Branch(prompt, ids[:cut], branches, derive_seed(seed, "first"), 1) for cut in cuts])
        drawn = opened.completion_ids[opened.sampled].cpu().view(len(cuts), branches)
        others: list[Branch] = []
        places: list[Int[Tensor, "branch"]] = []
        for cut, tokens in zip(cuts, drawn, strict=True):
            followed[cut] = tokens == ids[cut]
            for token in tokens[~followed[cut]].unique().tolist():
                places.append(cut * branches + (tokens == token).nonzero()[:, 0])
                others.append(Branch(prompt, [*ids[:cut], token], len(places[-1]), derive_seed(seed, "rest")))
        if others:
            scores.view(-1)[torch.cat(places)] = judge(branch(others)).cpu().double()
    return torch.stack([prefix_values(scores[:, half::2], followed[:, half::2], outcome) for half in range(2)])
