"""How completions are dealt out to ranks and micro-batches."""

import itertools
import math
import random

import pytest

from mmrl.scaling.balance import Work, balance

BUDGET = 16384
# Ranks, prompts on each in a pass, completions to each, and the share of groups that do not tie.
RECIPES = {
    "geometry3k": (8, 16, 5, 1),
    "geometry3k on 16": (16, 8, 5, 1),
    "geometry3k's reference pass": (8, 64, 5, 1),
    "two-nodes": (16, 8, 8, 1),
    "two-nodes with ties": (16, 8, 8, 0.6),
}


def like_geometry3k(seed, ranks, prompts, completions, untied=1):
    """Prompts of about 400 tokens. Completions have as many on average, with a long tail that varies by problem."""
    stream, rows, groups = random.Random(seed), itertools.count(), []
    for rank in [rank for rank in range(ranks) for _ in range(prompts) if stream.random() < untied]:
        usual = stream.gauss(math.log(330), 0.4)
        lengths = {next(rows): min(2048, math.ceil(stream.lognormvariate(usual, 0.45))) for _ in range(completions)}
        groups.append(Work(rank, int(400 * stream.lognormvariate(0, 0.15)), lengths))
    return groups


def tokens(plan, groups):
    """For each rank, those of each micro-batch. A prompt counts in every one that has any of its completions."""
    group_of = {row: number for number, group in enumerate(groups) for row in group.completions}

    def cost(rows):
        prompts = sum(groups[number].shared for number in {group_of[row] for row in rows})
        return prompts + sum(groups[group_of[row]].completions[row] for row in rows)

    return [[cost(rows) for rows in own] for own in plan]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_busiest_rank_has_at_most_1_08_times_the_mean_tokens(recipe):
    ranks, unbalanced = RECIPES[recipe][0], []
    for seed in range(10):
        groups = like_geometry3k(seed, *RECIPES[recipe])
        mean = sum(group.tokens for group in groups) / ranks  # with no prompt run twice
        found = tokens(balance(groups, ranks, BUDGET), groups)
        in_lock_step = sum(map(max, zip(*found, strict=True)))
        assert max(map(sum, found)) <= in_lock_step <= 1.08 * mean
        assert len(found[0]) <= math.ceil(1.08 * mean / BUDGET)
        unbalanced.append(max(sum(g.tokens for g in groups if g.holder == rank) for rank in range(ranks)) / mean)
    assert max(unbalanced) > 1.1


def test_most_completions_stay_with_their_pixels():
    groups = like_geometry3k(0, *RECIPES["geometry3k"])
    holder = {row: group.holder for group in groups for row in group.completions}
    stay = [holder[row] == rank for rank, own in enumerate(balance(groups, 8, BUDGET)) for rows in own for row in rows]
    assert sum(stay) > 0.75 * len(stay)


@pytest.mark.parametrize("budget", [0, 1, 700, 2000, BUDGET])
@pytest.mark.parametrize(("ranks", "prompts", "untied"), [(2, 1, 1), (3, 5, 0.7), (8, 1, 0.3), (2, 1, 0)])
def test_each_completion_runs_once_and_within_the_budget(ranks, prompts, untied, budget):
    for seed in range(5):
        groups = like_geometry3k(seed, ranks, prompts, 4, untied)
        plan = balance(groups, ranks, budget)
        batches = [rows for own in plan for rows in own]
        assert sorted(row for rows in batches for row in rows) == [row for group in groups for row in group.completions]
        assert [len(own) for own in plan] == [len(plan[0])] * ranks
        sizes = [size for own in tokens(plan, groups) for size in own]
        assert all(size <= budget or len(rows) == 1 for size, rows in zip(sizes, batches, strict=True))


def test_one_group_is_split_over_idle_ranks():
    groups = [Work(1, 100, dict.fromkeys(range(8), 500))]
    assert tokens(balance(groups, 4, BUDGET), groups) == [[1100]] * 4
