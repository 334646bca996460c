import math

import pytest
import torch

from mmrl.advantages import RLOO, GroupAdvantage, PerRewardAdvantage, UnscaledAdvantage
from tests.helpers import assert_golden, bare_rollouts, golden_cases

NAN = math.nan


def test_golden_group_advantages():
    ((params, given, expected),) = [case for case in golden_cases("objectives") if case[0]["kind"] == "advantage"]
    advantages = {"grpo": GroupAdvantage(params["eps"]), "dr_grpo": UnscaledAdvantage(), "rloo": RLOO()}
    for name, values in expected.items():
        assert_golden(advantages[name](given["rewards"], given["group"]), values)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1, 2], [-1, 0, 1]),
        ([100, 101, 102], [-1, 0, 1]),
        ([0, NAN, 1, 2], [-1, 0, 0, 1]),
        ([1, 1, 1], [0, 0, 0]),
        ([0.3, 0.30000004, 0.3], [0, 0, 0]),
        ([1000, 1000.00006], [0, 0]),
        ([1, NAN], [0, 0]),
        ([NAN, NAN], [0, 0]),
    ],
)
def test_one_group_by_hand(rewards, expected):
    found = GroupAdvantage()(torch.tensor(rewards, dtype=torch.float32), torch.zeros(len(rewards), dtype=torch.long))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_unscaled_and_leave_one_out_by_hand():
    rewards, group = torch.tensor([1, 0, 0, NAN, 5, 5, 2, NAN]), torch.tensor([0, 0, 0, 0, 1, 1, 2, 2])
    assert UnscaledAdvantage()(rewards, group).tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3, 0, 0, 0, 0, 0])
    assert RLOO()(rewards, group).tolist() == pytest.approx([1, -0.5, -0.5, 0, 0, 0, 0, 0])


def test_how_each_advantage_follows_the_rewards():
    rewards, group = torch.rand(12, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
    unscaled = UnscaledAdvantage()(rewards, group)
    torch.testing.assert_close(UnscaledAdvantage()(2 * rewards, group), 2 * unscaled)
    torch.testing.assert_close(RLOO()(rewards, group), unscaled * 4 / 3)
    torch.testing.assert_close(GroupAdvantage()(rewards + 1, group), GroupAdvantage()(rewards, group))


def test_each_reward_is_normalised_in_its_group_before_the_weighted_sum():
    def advantage(scale, kind=PerRewardAdvantage):
        rewards = {
            "right": torch.tensor([1.0, 0, 0, 1, 0, 9]),
            "length": scale * torch.tensor([-1.0, 0, 1, torch.nan, 5, 9]),
            "right/logged": torch.arange(6.0),
        }
        reward = rewards["right"] + 0.5 * rewards["length"].nan_to_num()
        reward[-1] = torch.nan  # it has left its group
        rollouts = bare_rollouts([[1]] * 6, group=torch.tensor([0, 0, 0, 1, 1, 1]), rewards=rewards, reward=reward)
        return kind().of(rollouts, {"right": 1, "length": 0.5}).tolist()

    third, half = 3**-0.5, 2**-0.5
    expected = pytest.approx([2 * third - 0.5, -third, 0.5 - third, half, -half, 0], abs=1e-4)
    assert advantage(1) == expected
    assert advantage(1000) == expected
    assert advantage(1000, GroupAdvantage) == pytest.approx([-1, 0, 1, -half, half, 0], abs=1e-2)
