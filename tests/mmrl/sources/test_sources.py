import pytest
import torch

from mmrl import GRPO
from mmrl.sources import Request, Sampled, Source
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module


class InTwoRounds(Source):
    def __init__(self, second_seed):
        self.second_seed = second_seed

    def __call__(self, prompts, draw):
        return draw.generate([*(Request(p, 2) for p in prompts), *(Request(p, 1, self.second_seed) for p in prompts)])


def rollouts_from(source, model):
    seen = fit(make_module(GRPO, model, source=source, min_new_tokens=6))
    assert seen.gradients[0].norm() > 0
    return seen.rollouts[0]


def test_requests_for_one_prompt_make_one_group_and_a_seed_makes_them_differ(tiny):
    plain, repeated, fresh = (rollouts_from(each, tiny()) for each in (Sampled(), InTwoRounds(0), InTwoRounds(1)))
    assert plain.groups() == repeated.groups() == fresh.groups()
    plain, repeated, fresh = (each.completion_ids.view(4, 3, 6) for each in (plain, repeated, fresh))
    assert torch.equal(repeated, plain[:, [0, 1, 0]])
    assert torch.equal(fresh[:, :2], plain[:, :2])
    assert (fresh[:, 2:] != plain).any(dim=2).all()


def test_a_source_may_log_and_its_rollouts_keep_the_steps_settings(tiny):
    class Pairs(Source):
        def __call__(self, prompts, draw):
            self.sampling = draw.sampling
            rollouts = draw.generate([Request(prompt, 2, seed=5) for prompt in prompts])
            rollouts.log("rows", len(rollouts))
            return rollouts

    seen = fit(make_module(GRPO, tiny(), source=(source := Pairs())))
    assert (seen.metrics[0]["train/rows"], seen.rollouts[0].sampling) == (8, source.sampling)


def test_a_source_that_returns_nothing_is_named(tiny):
    class Forgetful(Source):
        def __call__(self, prompts, draw):
            draw.generate([])

    with pytest.raises(ConfigError, match="Forgetful must return"):
        rollouts_from(Forgetful(), tiny())
