import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from mmrl.rewards import ExactAnswer, Format, FunctionReward
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.helpers import bare_prompt, bare_rollouts, fit, make_module, picture, sample


def scored(rewards, **sample_fields):
    samples = [sample("first", answer="a"), sample("second", answer=None)]
    samples = [replace(each, columns={"level": level}, **sample_fields) for level, each in enumerate(samples)]
    rollouts = bare_rollouts(
        [[1, 1], [1, 0], [1, 0]],
        prompts=[replace(bare_prompt(), sample=each) for each in samples],
        group=torch.tensor([0, 0, 1]),
        texts=["a", "<think></think><answer>b</answer>", "c"],
    )
    rewards(rollouts)
    return rollouts


def test_rewards_are_weighted_and_kept_one_by_one():
    rollouts = scored(RewardSet([Format(weight=0.1), ExactAnswer(weight=0.9)]))
    assert rollouts.reward.tolist() == pytest.approx([0.9, 0.1, 0])
    assert rollouts.rewards["format"].tolist() == [0, 1, 0]
    assert rollouts.rewards["exact_answer"].tolist() == pytest.approx([1, 0, math.nan], nan_ok=True)


def test_a_completion_that_no_reward_applies_to_is_not_scored_zero():
    assert scored(RewardSet(["ExactAnswer"])).reward.isnan().tolist() == [False, False, True]


def test_correctness_is_judged_by_the_answer_and_not_the_format():
    rewards = RewardSet([Format(), ExactAnswer(weight=0.5)])
    assert [flags.tolist() for flags in rewards.passed(scored(rewards))] == [[True, True, False], [True, False, False]]
    rewards = RewardSet([Format(), ExactAnswer()], pass_reward="format")
    assert rewards.passed(scored(rewards))[1].tolist() == [False, True, False]


@pytest.mark.parametrize("plain_text", [False, True])
def test_a_function_gets_trls_arguments(plain_text):
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        return np.array([1, 2, 3])

    assert scored(RewardSet([spy]), plain_text=plain_text).rewards["spy"].tolist() == [1, 2, 3]
    assert seen["completions"][0] == ("a" if plain_text else [{"role": "assistant", "content": "a"}])
    assert seen["prompts"][2] == ("second" if plain_text else sample("second").messages)
    assert (seen["completion_ids"], seen["level"], seen["answer"]) == ([[0, 0], [0], [0]], [0, 0, 1], ["a", "a", None])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda level: [1 / (1 - n) for n in level], r"ZeroDivisionError.*test_scoring.py:\d+.*'c' of record 'second'"),
        (lambda level: [1, 1, math.nan], "returned nan for the completion 'c' of record 'second'"),
        (lambda level: [1, -math.inf, 1], "returned -inf for .* record 'first'"),
        (lambda level: [1, 1e39, 1], r"returned 1e\+39"),
        (lambda level: [1, "1", 1], "returned '1'"),
        (lambda level: [1, 1], "returned 2 scores for 3 completions"),
        (lambda level: 1.0, "returned a float for 3 completions"),
        (lambda label: [], "it takes label, but the arguments on offer are answer, solution, level"),
    ],
)
def test_a_broken_reward_is_named_with_the_record(function, message):
    with pytest.raises(RewardError, match=f"'mine' .*{message}"):
        scored(RewardSet([FunctionReward(function, name="mine")]))


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ([], "There is no reward"),
        (["ExactAnswr"], "Did you mean ExactAnswer"),
        (["Format", "Format"], "Two rewards are named 'format'"),
        (["absent.py:f"], "absent.py does not exist"),
        (["math.py:scor"], "has no function 'scor'. Did you mean score"),
        (["bad.py:score"], "bad.py failed with SyntaxError"),
    ],
)
def test_a_wrong_list_of_rewards_is_rejected(rewards, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "math.py").write_text("from math import pi\ndef score(): return pi")
    (tmp_path / "bad.py").write_text("def score(:")
    with pytest.raises(ConfigError, match=message):
        RewardSet(rewards)


def test_a_rank_with_no_completions_calls_no_reward():
    rollouts = bare_rollouts(torch.zeros(0, 1))
    RewardSet([lambda completions: 1 / 0])(rollouts)
    assert rollouts.reward.shape == rollouts.correct.shape == (0,)


@pytest.mark.parametrize(("kind", "resized"), [("qwen2_5_vl", (84, 56)), ("smolvlm", None)])
def test_a_reward_sees_the_images_sizes_and_the_runs_progress(tiny, kind, resized):
    seen = []

    def spy(completion):
        seen.append(completion)
        return len(seen) % 2

    samples = [sample("Where?", [picture(0, 90, 60)]), sample("No image.")]
    data = ImageDataModule(samples, batch_size=2, shuffle=False, num_workers=0)
    fit(make_module(GRPO, tiny(kind), rewards=[spy], group_size=2), steps=2, data=data)
    media = [(c.group, c.original_size, c.resized_size, len(c.thumbnails)) for c in seen[:4]]
    assert media == [(0, (90, 60), resized, 1)] * 2 + [(1, None, None, 0)] * 2
    assert [(c.step, c.progress, c.max_new_tokens) for c in seen[::4]] == [(0, 0, 6), (1, 0.5, 6)]
