"""Rewards and credit for episodes, against values worked by hand and the authors' outputs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl.advantages import GroupAdvantage, UnscaledAdvantage
from mmrl.credit import AEMCredit, GiGPOCredit, PhaseCredit, ToolUseCredit
from mmrl.credit.gae import GAE
from mmrl.credit.prefix_tree import value_steps
from mmrl.distillation import ADRSCredit, AgentOPSDCredit, OPIDCredit, PCSDLoss
from mmrl.environments import CuriosityBonus, FrameThinkerBonus, ToolCostBonus, ZoomBonus
from mmrl.objectives import GSPO, SpanRatio, TurnMean, TurnRatio
from mmrl.records.episode import Call, Episode
from mmrl.records.insert import Insert
from mmrl.rewards import Completion, CropIoU, StepReward
from tests.helpers import assert_golden, bare_prompt, bare_rollouts, golden_cases, sample


def episodes(turns, reward=None, seen=None, advantage=None, **fields):
    """``turns`` has the lengths of each row's turns, and ``seen`` a number for each of its observations."""
    mask = pad_sequence([torch.ones(sum(own)) for own in turns], batch_first=True)
    seen = seen or [[0] * len(own) for own in turns]
    inserts = [
        tuple(
            Insert(sum(own[: n + 1]), replace(bare_prompt(), ids=torch.tensor([ids[n], 0])))
            for n in range(len(own) - 1)
        )
        for own, ids in zip(turns, seen, strict=True)
    ]
    reward = torch.tensor(reward or [0.0] * len(turns)).float()
    rollouts = bare_rollouts(mask, inserts=inserts, reward=reward, accuracy=reward, correct=reward >= 1, **fields)
    rollouts.set_advantage((advantage or GroupAdvantage())(reward, rollouts.group))
    return rollouts


def with_calls(reward, *calls, **fields):
    """``calls`` has, for each episode, how many each of its turns made."""
    made = [
        Episode(calls=[Call("f", turn=turn) for turn, n in enumerate(own) for _ in range(n)], media=sum(own))
        for own in calls
    ]
    return episodes([[1] * (len(own) + 1) for own in calls], reward, episodes=made, **fields)


def close(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_a_wrong_answer_gains_nothing_by_zooming():
    close(ZoomBonus()(with_calls([1, 1, 0], [1], [], [1]), None), [1.2, 0, 0])


def test_the_only_caller_of_eight_gains_and_an_unrepaired_error_costs_the_answer():
    rollouts = with_calls([1] * 8, [1], *[[]] * 7)
    close(CuriosityBonus()(rollouts, None), [0.175] + [0] * 7)
    rollouts = with_calls([1, 1], [1, 1], [1, 1])
    rollouts.episodes[0].calls[0].error = rollouts.episodes[1].calls[1].error = "No."
    close(CuriosityBonus()(rollouts, None), [-0.05, -1.05])


def test_only_the_last_crop_counts():
    def score(column, given, *calls):
        record = replace(sample("?"), columns={"extra_info": {"video_segment": given}, "box": given})
        return CropIoU(column).score(Completion("", record, episode=Episode(calls=list(calls))))

    clips = [Call("f", region=(2, 6)), Call("crop_video", {"start_time": 4, "end_time": 10}), Call("f", error="No.")]
    assert [score("extra_info.video_segment", [2, 6], *own) for own in (clips, clips[1:], [])] == [0.25, 0.25, 0]
    assert (score("box", "[0, 0, 2, 2]", Call("f", region=(1, 0, 2, 2))), score("box", None)) == (0.5, None)


def test_frame_thinker_pays_nothing_for_a_repeated_range_or_one_that_it_did_not_think_of():
    choose = "<think>From 10 to 20.</think><action>choose frames between 10 and 20</action>"
    look = "<action>get frame number at time 01:30</action>"
    turns = [[choose], [choose, choose], [choose.replace("From 10", "From 5")], [look, choose], []]
    prompt = replace(bare_prompt(), sample=sample("What happens at 01:30?"))
    rollouts = episodes([[1]] * 5, [1] * 5, episodes=[Episode(own) for own in turns], prompts=[prompt])
    close(rollouts.reward + FrameThinkerBonus()(rollouts, None), [1.02, 0, 0, 1.52, 1])


def test_tool_cost_ranks_correct_episodes_and_its_reference_never_rises():
    prompt = replace(bare_prompt(), sample=replace(sample("?"), columns={"tool_cost": [2, 4]}))
    rollouts = with_calls([1, 1, 1, 1, 0, 0, 0], [2], [2, 2], [1, 1, 1], [], [1], [1, 1], [1], prompts=[prompt])
    rollouts.episodes[-1].end = "turns"
    bonus, resumed = ToolCostBonus(), ToolCostBonus()
    close(bonus(rollouts, None), [0.2, 0.05, -0.02, 0, -0.1, 0, -0.5])
    bonus.observe(rollouts)
    bonus.observe(rollouts.select([1, 2]))
    resumed.load_state_dict(bonus.state_dict())
    close(resumed(rollouts, None)[:3], [0.2, -0.02, -0.1])


def test_gigpo_compares_the_turns_that_start_from_one_state():
    def credit(seen, **options):
        return GiGPOCredit(scale=False)(episodes([[1, 1], [1, 1]], [1, 0], seen, UnscaledAdvantage(), **options))

    close(credit([[1], [2]]), [[0.975, 0.5], [-0.975, -0.5]])
    close(credit([[1], [1]]), [[0.975, 1], [-0.975, -1]])
    failed = [Episode(), Episode(calls=[Call("f", error="No.")])]
    close(credit([[1], [2]], episodes=failed), [[1.025, 0.5], [-1.025, -0.5]])


def test_aem_weighs_each_turn_with_a_mean_of_one():
    rollouts = episodes([[2, 1], [2]], signals={"entropy": torch.tensor([[0.0, 0, 2], [1, 1, 0]])})
    rollouts.set_advantage(torch.ones(2))
    weights = torch.tensor([0, -1, -0.5]).exp()
    torch.testing.assert_close(AEMCredit()(rollouts)[[0, 0, 1], [1, 2, 0]], weights / weights.mean())


def test_phase_credit_leaves_the_tokens_after_the_last_call_alone():
    rollouts, rule = with_calls([1, 1, 0], [1, 1], [1], [1]), PhaseCredit()
    rule.check(SimpleNamespace(rewards=SimpleNamespace(rewards={"crop_iou": None}), advantage=UnscaledAdvantage()))
    rollouts.rewards["crop_iou"] = torch.tensor([0.9, 0.0, 1.0])
    close(rule(rollouts) - rollouts.token_advantage, [[0.15, 0.15, 0], [-0.075, 0, 0], [-0.075, 0, 0]])


def test_a_turn_whose_result_is_ignored_loses_credit():
    rollouts = episodes([[1, 1, 1]] * 2, signals={"tool_dependence": torch.tensor([[0, 0.2, 3]] * 2)})
    rollouts.set_advantage(torch.tensor([1.0, -1.0]))
    close(ToolUseCredit()(rollouts), [[0.5, 1, 1], [-1, -1, -1]])


def test_tempos_prefixes_branch_at_another_observation():
    close(value_steps(episodes([[1, 2]] * 2, [1, 0], [[1], [1]]))[0], [[0, 0, 0]] * 2)
    close(value_steps(episodes([[1, 2]] * 2, [1, 0], [[1], [2]]))[0], [[0, 0.5, 0], [0, -0.5, 0]])


def test_spans_windows_and_ratios_stop_at_a_turns_end():
    rollouts, logp = episodes([[3, 2]]), torch.tensor([[0.1, 0.0, -0.1, 0.06, 0.0]])
    rollouts.set_advantage(torch.ones(1))
    close(SpanRatio(2)(logp, rollouts).neg().log(), [[0.05, 0.05, -0.1, 0.03, 0.03]])
    close(TurnRatio(1, 1)(logp, rollouts).neg().log(), [[0, 0, 0, 0.03, 0.03]])
    close(TurnMean()(rollouts), [[1 / 6] * 3 + [1 / 4] * 2])
    single = episodes([[5]], [1])
    torch.testing.assert_close(TurnRatio()(logp, single), GSPO()(logp, single))
    torch.testing.assert_close(
        PCSDLoss().gate(9 * logp, rollouts)[:, :3], PCSDLoss().gate(9 * logp[:, :3], episodes([[3]]))
    )


def estimated(turns, values, reward=1, gamma=1, lam=1, unit=1, weight=0, **fields):
    rollouts, gae = (
        episodes([turns], [reward], signals={"value": torch.tensor([values])}, **fields),
        GAE(gamma, lam, unit, False),
    )
    gae.check(SimpleNamespace(rewards=SimpleNamespace(rewards={"step": StepReward(weight)})))
    gae.estimate(rollouts)
    return gae(rollouts)[0], rollouts.signals["return"][0]


def test_gae_over_tokens_turns_and_spans():
    values = [0.5, 0.1, 0.8, 0.3]
    close(torch.stack(estimated([2, 2], values)), [[1 - each for each in values], [1] * 4])
    close(estimated([2, 2], values, gamma=0.99, unit="turn")[0], [0.49, 0.49, 0.2, 0.2])
    # The spans are two tokens, the third, and the last by itself.
    close(estimated([4], values, lam=0.5, unit=2)[0], [0.425, 0.425, -0.15, 0.7])
    close(estimated([2], [0.0, 0.0], lam="adaptive")[0], [2 / 3, 1])
    paid = {"episodes": [Episode(step_rewards=[0.25, 0])], "weight": 2, "reward": 1.5}
    close(estimated([2, 2], [0.0] * 4, **paid)[0], [1.5, 1.5, 1, 1])
    close(estimated([2, 2], values, reward=float("nan"))[0], [0] * 4)


def test_golden_agent_opsd_and_adrs():
    cases = [case for case in golden_cases("distillation") if case[0]["kind"] in ("agent_opsd", "adrs")]
    assert len(cases) == 4
    for params, given, expected in cases:
        mask = given["mask"].bool()
        episode = given.get("episode", torch.arange(len(mask)))
        members = [(episode == number).nonzero()[:, 0] for number in episode.unique()]

        def joined(values, mask=mask, members=members):
            return pad_sequence([values[rows][mask[rows]] for rows in members], batch_first=True)

        firsts = [int(rows[0]) for rows in members]
        names = {"teacher_logp": "teacher_logp", "logp": "old_logp", "teacher_mask": "mask"}
        signals = {name: joined(given[key].float()) for name, key in names.items() if key in given}
        turns = [mask[rows].sum(dim=1).tolist() for rows in members]
        rollouts = episodes(turns, given["rewards"][firsts].tolist(), group=given["group"][firsts], signals=signals)
        if params.pop("kind") == "adrs":
            params.pop("sharpness")
            rule = ADRSCredit(**params)
        else:
            rule = AgentOPSDCredit(**params)
            rollouts.set_advantage(given["advantages"][firsts])
        assert_golden(rule(rollouts), joined(expected["token_advantages"]))


def test_opid_takes_a_turns_own_skill_or_else_the_episodes():
    ones, rollouts = torch.ones(1, 3), episodes([[1, 1, 1]])
    rollouts.signals = {"logp": -ones, "teacher_logp": ones, "turn_1_logp": 2 * ones, "turn_0_logp": 9 * ones}
    rollouts.signals |= {"teacher_mask": ones, "turn_1_mask": ones, "turn_0_mask": 0 * ones}
    close(OPIDCredit(1, max_turns=2)(rollouts), [[2, 3, 2]])


@pytest.mark.parametrize("seed", range(5))
def test_agent_opsd_stays_within_its_band(seed):
    noise = torch.randn(2, 2, 6, generator=torch.Generator().manual_seed(seed))
    signals = {"logp": noise[0], "teacher_logp": noise[1], "teacher_mask": torch.ones(2, 6)}
    rollouts = episodes([[1, 3, 2], [6]], [1, 0], signals=signals)
    scale = AgentOPSDCredit()(rollouts) / rollouts.token_advantage
    assert 0.9 - 1e-6 <= scale[0].min() < scale[0].max() <= 1.1 + 1e-6
    close(scale[1], [1] * 6)
