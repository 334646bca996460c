import asyncio
import json
import math
from dataclasses import replace
from functools import partial

import pytest

from mmrl.rewards import ExactAnswer, FunctionReward, Score, Span
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.helpers import SMALL_TILES, SMOLVLM2, picture, read_jsonl, read_metrics, sample, shared
from tests.mmrl.rewards.helpers import record, rollouts_of, run

# Each gives `right` for the reference, and 0 otherwise.
FILES = {
    "trl": """
def reward(prompts, completions, completion_ids, solution, right=1, **kwargs):
    return [right * (chat[0]["content"] == wanted) for chat, wanted in zip(completions, solution)]
""",
    "easyr1": """
def reward(reward_inputs, right=1):
    hits = [each["response"] == each["ground_truth"] for each in reward_inputs]
    return [{"overall": right * hit, "accuracy": hit} for hit in hits]
""",
    "easyr1_sequential": """
REWARD_TYPE = "sequential"
def reward(item, right=1):
    return {"overall": right * (item["response"] == item["ground_truth"])}
""",
    "verl": """
def reward(data_source, solution_str, ground_truth, extra_info=None, right=1):
    return {"score": right * (solution_str == ground_truth), "acc": solution_str == ground_truth, "pred": solution_str}
""",
    "verl_batch": """
def reward(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [kwargs.get("right", 1) * (a == b) for a, b in zip(solution_strs, ground_truths)]
""",
    "swift": """
class reward:
    def __init__(self, right=1):
        self.right = right
    def __call__(self, completions, solution, **kwargs):
        return [self.right * (text == wanted) for text, wanted in zip(completions, solution)]
""",
    "mmrl": """
def reward(completion, right=1):
    return right * (completion.text == completion.sample.answer)
""",
}


@pytest.mark.parametrize("signature", FILES)
@pytest.mark.parametrize(("prefix", "timeout"), [("", None), ("async ", 0)])
def test_each_signature_is_told_apart_and_called(signature, prefix, timeout, tmp_path):
    source = FILES[signature].replace("def reward", f"{prefix}def reward").replace("def __call", f"{prefix}def __call")
    (tmp_path / "theirs.py").write_text(source)
    reward = FunctionReward(f"{tmp_path}/theirs.py:reward", weight=0.5, kwargs={"right": 4}, timeout=timeout)
    rollouts, _ = run(reward, rollouts_of(["a", "b", "b"], [record("a"), record("b")], group=[0, 0, 1]))
    assert (rollouts.reward.tolist(), rollouts.correct.tolist()) == ([2, 0, 2], [True, False, True])
    logged = {"easyr1": {"reward/accuracy"}, "verl": {"reward/acc"}}.get(signature, set())
    assert set(rollouts.rewards) == {"reward", *logged}


def test_easyr1s_accuracy_decides_what_is_right():
    def compute_score(inputs):
        hits = [each["response"] == "1" for each in inputs]
        return [
            {"overall": 0.9 if hit else 1, "accuracy": hit, "n": each["response_length"]}
            for hit, each in zip(hits, inputs, strict=True)
        ]

    rollouts, _ = run(compute_score, rollouts_of(["1", "22"]))
    assert rollouts.correct.tolist() == [True, False]
    assert rollouts.rewards["compute_score/n"].tolist() == [2, 3]


def test_verl_gets_the_records_own_values():
    seen = []

    def score(solution_str, **rest):
        seen.append(rest)

    stated = record("[1, 2]", data_source="me/shapes", reward_model={"ground_truth": [1, 2]}, extra_info={"index": 7})
    run(score, rollouts_of(["a", "b"], [stated, record("x")]))
    assert seen == [
        {"data_source": "me/shapes", "ground_truth": [1, 2], "extra_info": {"index": 7}},
        {"data_source": None, "ground_truth": "x", "extra_info": {}},
    ]


def test_swift_gets_the_chat_with_its_completion_and_an_object_can_be_called_as_trl():
    class Spy:
        def __call__(self, completions, **kwargs):
            self.completions, self.kwargs = completions, kwargs
            return [0]

    spy, rollouts = Spy(), rollouts_of(["a"], [sample("What?", [picture(0)])])
    run(spy, rollouts)
    assert spy.completions == ["a"]
    assert spy.kwargs["messages"] == [
        [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "a"}]
    ]
    run(FunctionReward(spy, signature="trl"), rollouts)
    assert spy.completions == [[{"role": "assistant", "content": "a"}]]


def test_trl_gets_the_trainers_state_the_stated_prompt_and_its_loggers():
    def mine(prompts, solution, trainer_state, log_extra, log_metric):
        assert (prompts[0][0]["content"], solution) == ("as stated", [[4], [4]])
        log_extra("size", [3, 5])
        log_extra("read", ["text", "text"])
        log_metric("accuracy", 1)
        return [trainer_state.global_step / trainer_state.max_steps, trainer_state.max_steps]

    rollouts = rollouts_of(["a", "b"], [record("[4]", prompt=[{"role": "user", "content": "as stated"}], solution=[4])])
    assert run(mine, rollouts)[0].reward[0] == 0
    rollouts.step, rollouts.progress = 3, 0.25
    run(mine, rollouts)
    assert {name: values.tolist() for name, values in rollouts.rewards.items()} == {
        "mine": [0.25, 12],
        "mine/size": [3, 5],
        "mine/metric/accuracy": [1, 1],
    }
    assert rollouts.correct.tolist() == [False, True]


def test_trls_own_rewards_run_unchanged():
    theirs = pytest.importorskip("trl.rewards")
    rewards = [theirs.think_format_reward, FunctionReward(theirs.get_soft_overlong_punishment(20, 10), name="long")]
    rollouts, _ = run(rewards, rollouts_of(["<think></think>1", "1"]))
    assert rollouts.rewards["think_format_reward"].tolist() == [1, 0]
    assert rollouts.rewards["long"].tolist() == pytest.approx([-0.7, 0])


def test_media_and_spans_cross_to_a_functions_process_and_back(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from mmrl.rewards import Score, Span\n"
        "def widths(completions, image): return [Score(each.width, [Span('b', -1)]) for each in image]"
    )
    rollouts, _ = run(f"{tmp_path}/mine.py:widths", rollouts_of(["ab"], [sample("?", [picture(0, width=9)])]))
    assert (rollouts.reward.tolist(), rollouts.token_rewards["widths"].tolist()) == ([9], [[0, -1, 0]])


def test_async_calls_run_together_on_one_loop_even_inside_another():
    loops, barrier = set(), asyncio.Barrier(3)

    async def together(completion):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 20)
        return Score(len(completion.text), [Span("a", 1)])

    async def notebook():
        return run(together, rollouts_of(["a", "bb", "ccc"]))[0]

    assert run(together, rollouts_of(["a", "bb", "ccc"]))[0].reward.tolist() == [1, 2, 3]
    assert asyncio.run(notebook()).reward.tolist() == [1, 2, 3]
    assert len(loops) == 1


def test_a_partial_keeps_its_name_and_signature():
    def scaled(completions, by):
        return [by * len(chat[0]["content"]) for chat in completions]

    assert run(partial(scaled, by=2), rollouts_of(["abc"]))[0].rewards["scaled"].tolist() == [6]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda reward_inputs, limit: [], {}, "read as easyr1, also takes limit"),
        (lambda solution_str, label: 0, {}, "read as verl, also takes label"),
        (lambda reward_inputs, limit=1: [], {"kwargs": {"limt": 2}}, "no argument 'limt'. Did you mean limit"),
        (lambda completions: [], {"signature": "other"}, "signature must be one of"),
        (lambda completions: [], {"timeout": math.nan}, "timeout must be in seconds"),
        (dict, {}, "cannot be called"),
        (ExactAnswer, {}, "is a Reward, and not a function"),
        (3, {}, "3 is no reward"),
    ],
)
def test_a_function_that_cannot_be_called_is_rejected_at_start_up(function, options, message):
    with pytest.raises(ConfigError, match=message):
        RewardSet([FunctionReward(function, **options)])


def test_a_error_in_another_process_names_the_line_and_the_record(tmp_path):
    (tmp_path / "mine.py").write_text("\nasync def inverse(solution_str):\n    return 1 / int(solution_str)")
    samples = [replace(record(), origin=f"data.jsonl:{line}") for line in (1, 2)]
    with pytest.raises(RewardError, match=r"ZeroDivisionError.*mine.py:3, on the completion '0' of data.jsonl:2"):
        run(f"{tmp_path}/mine.py:inverse", rollouts_of(["1", "0"], samples))


def test_a_dict_needs_its_score():
    with pytest.raises(RewardError, match=r"a dict of accuracy for .* under 'overall'"):
        run(lambda reward_input: {"accuracy": 1}, rollouts_of(["1"]))


@pytest.mark.pretrained
def test_geometry3k_trains_smolvlm2_with_a_reward_file_in_each_signature(mmrl, tmp_path, monkeypatch):
    problems = shared("samples/geometry3k/problems.jsonl")
    monkeypatch.chdir(tmp_path)
    # So small a model is seldom right in a few tokens, so each also pays for length, and the groups do not tie.
    worth = "def worth(text, wanted):\n    return (wanted in text) + len(text) / 100\n"
    files = {
        "trl": "def trl(completions, answer, **kwargs):\n"
        "    return [worth(chat[0]['content'], wanted) for chat, wanted in zip(completions, answer)]",
        "easyr1": "def easyr1(reward_inputs):\n"
        "    return [{'overall': worth(x['response'], x['ground_truth']), 'format': 1} for x in reward_inputs]",
        "verl": "def verl(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return worth(solution_str, ground_truth)",
        "swift": "class swift:\n"
        "    def __call__(self, completions, solution, **kwargs): return list(map(worth, completions, solution))",
    }
    for name, source in files.items():
        (tmp_path / f"{name}_reward.py").write_text(worth + source)
    model = {"model_name": SMOLVLM2, "processor_kwargs": SMALL_TILES, "group_size": 2, "max_new_tokens": 4}
    model["rewards"] = [f"{name}_reward.py:{name}" for name in files]
    trainer = {"max_steps": 1, "accelerator": "cpu", "enable_checkpointing": False}
    config = {"model": model, "data": {"train": str(problems), "batch_size": 3, "num_workers": 0}, "trainer": trainer}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    status, printed = mmrl("fit", "--config", "run.yaml")
    assert status == 0, printed
    (folder,) = (tmp_path / "runs").iterdir()
    (step,) = [row for row in read_metrics(folder) if "train/reward" in row]
    assert step["train/grad_norm"] > 0
    assert step["train/reward/easyr1/format"] == 1
    assert [step[f"train/reward/{name}"] for name in files] == pytest.approx([step["train/reward"] / 4] * 4)
    logged = read_jsonl(folder / "completions.jsonl")
    assert len({row["rewards"]["trl"] for row in logged}) > 1
    assert all(len({row["rewards"][name] for name in files}) == 1 for row in logged)
