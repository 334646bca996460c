"""Branches of every kind, for the tests on a CPU, on the second device and on a GPU."""

import torch

from mmrl.samplers.branches import Branch

ANSWER, OTHER = [40, 41, 43, 44, 46, 47, 49, 50, 52], [40, 41, 53, 55, 56]


def many_branches(prompts):
    """Cuts of two answers that part ways, offshoots, limits and no start at all, with the prompts in no order."""
    first, second, *rest = prompts
    return [
        Branch(second, ANSWER[:4], 2),
        *(Branch(first, ANSWER[:cut], 3, seed=cut % 2) for cut in (0, 1, 2, 6, 9)),
        Branch(first, OTHER, 2, max_tokens=3),
        Branch(first, [*ANSWER[:5], 58], 19),
        Branch(first, [*ANSWER[:5], 59], max_tokens=1),
        Branch(second, [], 2, seed=5, max_tokens=1),
        *(Branch(prompt, OTHER[:3], 2) for prompt in rest),
    ]


def scoring_gap(plain, found):
    """The largest gap between a sampled token's log-prob and that of the model's own forward."""
    logp = plain.measure(found).logp
    return float((logp - found.sampler_logp)[found.sampled].abs().max())


def on_the_cpu(found):
    return {name: getattr(found, name).cpu() for name in ("completion_ids", "sampled", "truncated", "sampler_logp")}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
