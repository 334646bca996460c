import random
from dataclasses import replace

import pytest
import torch

from mmrl.policy.paths.base import Group
from mmrl.policy.paths.packing import micro_batches, pack, token_budget
from tests.helpers import bare_prompt, random_answers


def test_completions_go_on_from_the_prompts_largest_position_and_start_from_its_last_token():
    prompt = replace(
        bare_prompt(),
        ids=torch.tensor([7, 8, 8, 9]),
        vision_mask=torch.tensor([False, True, True, False]),
        positions=torch.tensor([[0, 1, 1, 2]]),
    )
    row = pack([Group(prompt, [torch.tensor([1, 2, 3]), torch.tensor([4]), torch.tensor([5, 6])])], False, "cpu")
    assert row.ids.tolist() == [7, 8, 8, 9, 1, 2, 5]
    assert row.positions.tolist() == [[0, 1, 1, 2, 3, 4, 3]]
    assert row.predictors.tolist() == [3, 4, 5, 3, 3, 6]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_hold_each_completion_once_and_keep_to_the_budget(seed, share):
    draw = random.Random(seed)
    prompts = [replace(bare_prompt(), ids=torch.zeros(draw.randint(1, 40))) for _ in range(draw.randint(1, 5))]
    rollouts = random_answers(prompts, [[draw.randint(1, 20) for _ in range(4)] for _ in prompts])
    budget = draw.randint(1, 150)
    batches = micro_batches(rollouts, budget, share)
    assert sorted(row for rows in batches for row in rows) == list(range(len(rollouts)))
    for rows in batches:
        groups = rollouts.group[rows].tolist()
        tokens = int(rollouts.lengths[rows].sum()) + sum(len(prompts[g]) for g in (set(groups) if share else groups))
        assert tokens <= budget or len(rows) == 1


@pytest.mark.parametrize(
    ("given", "length", "device", "budget"),
    [(None, 80, "cpu", 592), (None, 80, "cuda", 4096), (None, 6000, "cuda", 12000), (100, 6000, "cuda", 100)],
)
def test_the_default_budget_leaves_a_long_prompt_room_to_be_shared(given, length, device, budget):
    prompts = [bare_prompt(), replace(bare_prompt(), ids=torch.zeros(length))]
    assert token_budget(given, prompts, torch.device(device)) == budget
