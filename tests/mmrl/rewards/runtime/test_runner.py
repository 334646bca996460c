import copy
import os
import signal
import threading
from contextlib import closing

import pytest

from mmrl.rewards import FunctionReward, Reward, SpanJudge
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.helpers import read_metrics
from tests.mmrl.rewards.helpers import record, rollouts_of, run

pytestmark = pytest.mark.filterwarnings("ignore:The reward .* ran past")

CARELESS = """
import asyncio, json, os, re, sys, time

def worth(text):
    if text.startswith("["):
        return len(json.loads(text))
    if text == "crash":
        os._exit(1)
    if text.startswith("x"):
        return bool(re.fullmatch("(x+x+)+y", text))
    base, _, power = text.partition("^")
    return int(base) ** int(power or 1)

def single(solution_str):
    return worth(solution_str)

def batch(completions):
    return [worth(chat[0]["content"]) for chat in completions]

def in_pairs(completions):
    scores = batch(completions)
    return [score - scores[row ^ 1] + 10 for row, score in enumerate(scores)]

def slow(completions):
    time.sleep(0.05 * len(completions))
    return [len(completions)] * len(completions)

async def waits(solution_str):
    await asyncio.sleep(0 if solution_str == "1" else 1000)
    return 1

def flags(completion):
    return [(0, worth(completion.text))]

def process(completion):
    return 0 if "torch" in sys.modules else os.getpid()

def hangs_on_two(id, completion_ids):
    while "two" in id:
        pass
    return [sum(ids) % 2 for ids in completion_ids]
"""
HUGE_POWER = "9^99999999999"


@pytest.fixture
def careless(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    return lambda name, **options: FunctionReward(f"{tmp_path}/careless.py:{name}", **{"timeout": 0.25, **options})


@pytest.mark.parametrize("name", ["single", "batch"])
def test_hostile_completions_are_counted_and_the_others_keep_their_scores(name, careless):
    texts = ["2^3", HUGE_POWER, "[" * 20_000, "crash", "x" * 60, "[1, 2]"]
    with pytest.warns(UserWarning, match=r"ran past 0.25 s.*the completion '9\^9") as warned:
        rollouts, counts = run(careless(name), rollouts_of(texts))
    assert rollouts.reward.tolist() == [8, 0, 0, 0, 0, 2]
    assert counts == {f"{name}/timeouts": 4}
    assert len(warned) == 1


@pytest.mark.parametrize(("weight", "worst"), [(1, -3), (-1, 2)])
def test_hanging_never_pays(weight, worst, careless):
    rollouts, _ = run(careless("single", weight=weight), rollouts_of(["-3", "crash", "2"]))
    assert rollouts.rewards["single"].tolist() == [-3, worst, 2]


def test_a_function_that_compares_completions_still_gets_whole_groups(careless):
    texts = ["1", "3"] * 9 + ["crash", "5"]
    rollouts = rollouts_of(texts, [record()] * 10, group=[row // 2 for row in range(20)])
    assert run(careless("in_pairs"), rollouts)[0].reward.tolist() == [8, 12] * 9 + [0, 10]


def test_a_batch_that_is_only_large_loses_nothing(careless):
    rollouts, counts = run(careless("slow"), rollouts_of(["1"] * 7))
    assert (rollouts.reward.tolist(), counts) == ([7] * 7, {"slow/timeouts": 0})


def test_an_async_function_that_never_returns_times_out(careless):
    rollouts, counts = run(careless("waits"), rollouts_of(["1", "2"]))
    assert (rollouts.reward.tolist(), counts) == ([1, 0], {"waits/timeouts": 1})


def test_a_span_judge_that_hangs_flags_nothing(careless, tmp_path):
    rollouts, counts = run(SpanJudge(f"{tmp_path}/careless.py:flags", timeout=0.25), rollouts_of(["1", HUGE_POWER]))
    assert rollouts.token_rewards["span_judge"].sum(dim=1).tolist() == [-1, 0]
    assert rollouts.reward.isnan().all()
    assert counts == {"span_judge/timeouts": 1, "span_judge/failures": 0, "span_judge/spans_not_found": 0}


def test_a_class_or_a_closure_gets_a_process_when_it_has_a_timeout():
    class Power(Reward):
        def score(self, completion):
            return 9 ** int(completion.text)

    factor = 2
    closure = FunctionReward(lambda completion: factor * len(completion.text), name="closure", timeout=30)
    rollouts, counts = run([Power(timeout=0.25), closure], rollouts_of(["2", "99999999999"]))
    assert (rollouts.reward.tolist(), counts) == ([83, 22], {"power/timeouts": 1, "closure/timeouts": 0})


@pytest.mark.parametrize(("prefix", "timeout"), [("", 0), ("async ", 0), ("", 30)])
def test_a_reward_that_exits_is_an_error(prefix, timeout, tmp_path):
    (tmp_path / "quits.py").write_text(
        f"import sys\n{prefix}def score(completion): return completion.text or sys.exit(0)"
    )
    with pytest.raises(RewardError, match=r"'score' called sys.exit\(0\) at .*quits.py:2, on the completion ''"):
        run(FunctionReward(f"{tmp_path}/quits.py:score", timeout=timeout), rollouts_of(["", ""]))


@pytest.mark.filterwarnings("ignore:The reward")
@pytest.mark.parametrize("signature", ["single", "batch"])
def test_a_reward_that_always_crashes_stops_the_run(careless, signature, monkeypatch):
    monkeypatch.setattr("mmrl.rewards.runtime.runner._MAX_LOST", 2)
    with pytest.raises(RewardError, match="scored none of its first 2 completions: it ended its process with status 1"):
        run(careless(signature), rollouts_of(["crash"] * 3))


def test_a_reward_that_cannot_move_or_start_is_rejected(tmp_path):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be pickled.*Set its timeout to 0"):
        RewardSet([FunctionReward(lambda completion: lock.locked(), timeout=1)])
    (tmp_path / "quits.py").write_text("raise SystemExit(3)")
    with pytest.raises(RewardError, match="ended as it started"):
        RewardSet([f"{tmp_path}/quits.py:score"])


def test_a_file_runs_without_torch_in_one_process_that_is_replaced_if_lost_and_ends_on_close(careless):
    def process(rewards):
        rollouts = rollouts_of(["1"])
        rewards(rollouts)
        assert rollouts.reward > 0
        return int(rollouts.reward)

    with closing(RewardSet([careless("process", timeout=None)])) as rewards:
        first = process(rewards)
        assert process(rewards) == first != os.getpid()
        os.kill(first, signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        second = process(rewards)
        with closing(copy.deepcopy(rewards)) as twin:
            assert len({first, second, process(twin)}) == 3
        assert rewards.take_counts() == {"process/timeouts": 0}
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


def test_a_run_goes_on_and_logs_its_timeouts(project, mmrl, careless):
    reward = "{class_path: FunctionReward, init_args: {function: 'careless.py:hangs_on_two', timeout: 0.25}}"
    options = ["--model.rewards", f"[{reward}]", "--model.group_size", 2, "--trainer.limit_val_batches", 0]
    status, printed = mmrl("fit", "--config", "run.yaml", *options)
    assert status == 0, printed
    (folder,) = (project / "runs").iterdir()
    assert [row["train/reward/hangs_on_two/timeouts"] for row in read_metrics(folder) if "train/loss" in row] == [2, 2]
