import pytest
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from mmrl.utils.errors import RewardError
from tests.helpers import fit, make_module, sample


def train(tiny, answers, rewards, steps):
    samples = [sample(f"Why {number}?", answer=answer) for number, answer in enumerate(answers)]
    data = ImageDataModule(samples, batch_size=4, shuffle=False, num_workers=0)
    return fit(make_module(GRPO, tiny(), rewards=rewards, group_size=2, max_new_tokens=1), steps, data)


@pytest.mark.parametrize(("records", "steps", "seen"), [(40, 50, 16), (4, 50, 4), (40, 2, 8)])
def test_a_run_whose_rewards_all_give_none_stops_early(tiny, records, steps, seen):
    with pytest.raises(RewardError, match=rf"gave None for all completions of the first {seen} prompt.*Use a reward"):
        train(tiny, ["1"] * records, [lambda completion: None], steps)


def test_records_without_answers_are_named_as_the_cause(tiny):
    with pytest.raises(RewardError, match=r"\(exact_answer\).*None of them has a reference answer"):
        train(tiny, [None] * 4, None, 5)


def test_batches_without_a_reward_are_fine_among_others(tiny):
    assert len(train(tiny, [None] * 8 + ["1"] + [None] * 15, None, 6).metrics) == 6
