"""Rewards that are laid out and called as other trainers' are."""

from dataclasses import replace
from textwrap import dedent

import pytest

from mmrl.rewards import Completion, FunctionReward, Score, Span
from mmrl.rewards.runtime.runner import Runner
from mmrl.utils.errors import ConfigError, RewardError
from tests.helpers import picture, sample
from tests.mmrl.rewards.helpers import record, rollouts_of, run

pytestmark = pytest.mark.filterwarnings("ignore:Part of")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back

    def write(name, source=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dedent(source))

    return write


def scores(function, texts=("1", "2"), of=None, options=None, **fields):
    completions = [Completion(text, of or record(), list(text.encode()), **fields) for text in texts]
    reward = FunctionReward(function, **{"timeout": 0, **(options or {})})
    return [score.total for score in Runner(reward).scores(completions)]


def compute_score(reply, tests, partial=False):
    return reply == tests, ["notes"]


@pytest.mark.parametrize(
    "function",
    [
        lambda predict_str, ground_truth, boxed=True: predict_str == ground_truth,
        lambda completion, ground_truth: completion == ground_truth,
        lambda data_source, output, ground_truth: {"overall": output == ground_truth == "1"},
        lambda predicts, ground_truths: [a == b for a, b in zip(predicts, ground_truths, strict=True)],
        lambda solution_str, extra_info: solution_str == "1" and extra_info["num_turns"] is None,
        compute_score,
    ],
)
def test_verls_scorers_name_their_parameters_as_they_like(function):
    assert scores(function) == [1, 0]


def test_relative_imports_work_without_importing_the_trainer_around_them(write):
    write("big_trainer/__init__.py", "raise RuntimeError('the whole trainer')")
    write("big_trainer/text.py", "def same(a, b): return a == b")
    write(
        "big_trainer/scores/__init__.py",
        "WORTH = 3\ndef pick(solution_str):\n    from . import math\n    return math.score(solution_str, '2')",
    )
    write(
        "big_trainer/scores/math.py",
        """
        from . import WORTH
        from ..text import same
        def score(output, ground_truth): return WORTH * same(output, ground_truth)
        """,
    )
    assert scores("big_trainer/scores/math.py:score") == [3, 0]
    assert scores("big_trainer/scores/__init__.py:pick") == [0, 3]


def test_a_dotted_path_names_a_static_method_in_the_working_folder(write):
    write(
        "my_package/rewards.py", "class Task:\n    @staticmethod\n    def size(completion): return len(completion.text)"
    )
    rollouts, counts = run("my_package.rewards:Task.size", rollouts_of(["abc"]))
    assert (rollouts.reward.tolist(), counts) == ([3], {"size/timeouts": 0})
    with pytest.raises(ConfigError, match="my_pakage is neither installed nor in this folder"):
        FunctionReward("my_pakage.rewards:size")


SCRIPT = """
from __future__ import annotations
import re, absent_trainer
from os import sep, no_longer_there
from absent_metrics import distance

absent_trainer.patch()
TABLE, WORTH = {}, 2
TABLE["near"] = distance

class Config(absent_trainer.Config): ...

def fine(completion: Config): return WORTH * bool(re.match("1", completion.text + sep))
def helper(text):
    try:
        return distance(text)
    except Exception:
        return 0
def swallows(completion): return helper(completion.text)
def looks_up(completion): return len(TABLE)

if __name__ == "__main__":
    raise SystemExit
"""


def test_a_reward_is_taken_from_a_script_whose_trainer_is_not_installed(write):
    write("train.py", SCRIPT)
    with pytest.warns(UserWarning, match="Part of .*train.py cannot be imported .*absent_trainer"):
        assert scores("train.py:fine") == [2, 0]


@pytest.mark.parametrize("name", ["swallows", "looks_up", "Config"])
def test_a_reward_that_could_reach_a_failed_import_is_refused(write, name):
    write("train.py", SCRIPT)
    with pytest.raises(ConfigError, match=r"No module named 'absent_\w+'. Install what it imports"):
        scores(f"train.py:{name}")


def test_an_unrelated_error_in_such_a_script_is_not_passed_over(write):
    write("train.py", "import absent_trainer\nLIMIT = 1 / 0\ndef score(completion): return 1")
    with pytest.raises(ConfigError, match="ZeroDivisionError"):
        scores("train.py:score")
    write("quits.py", "raise SystemExit(0)")
    with pytest.raises(RewardError, match=r"importing it calls sys.exit\(0\)"):
        scores("quits.py:score")


def test_a_factory_is_called_with_the_kwargs():
    def get_length_reward(limit):
        return lambda completion_ids, **kwargs: [len(ids) / limit for ids in completion_ids]

    assert scores(get_length_reward, ["ab"], options={"kwargs": {"limit": 4}}) == [0.5]
    with pytest.raises(ConfigError, match=r"Making the reward .*limit"):
        scores(get_length_reward)


def test_a_swift_plugin_gets_its_args_and_the_fields_of_each_sample(write):
    write(
        "plugin.py",
        """
        from swift.rewards import ORM, orms
        from swift.infer_engine import Engine

        class Long(ORM):
            def __init__(self, args=None, **kwargs):
                super().__init__(args)
                self.free = args.soft_max_length - args.soft_cache_length
            def __call__(self, texts, is_truncated, **kwargs):
                assert kwargs["finish_reason"] == ["length"] and is_truncated == [True] and texts == ["abcde"]
                return [(len(kwargs["response_token_ids"][0]) - self.free) * self.args.repetition_max_penalty]

        orms["long"] = Long
        """,
    )
    fields = {"max_new_tokens": 5, "truncated": True}
    for kwargs in ({"args": {"soft_cache_length": 2}}, {"soft_cache_length": 2}):
        assert scores("plugin.py:Long", ["abcde"], options={"kwargs": kwargs}, **fields) == [-2]
    with pytest.raises(ConfigError, match=r"kwargs: \{args: \{soft_cache_length"):
        scores("plugin.py:Long", ["abcde"], **fields)


@pytest.mark.parametrize("on_disk", [False, True])
def test_vlm_r1_gets_the_grid_the_images_file_and_a_tagged_solution(write, on_disk):
    write(
        "grounding.py",
        """
        from PIL import Image
        def scale(completions, solution, **kwargs):
            assert (solution, kwargs["accu_reward_method"]) == (["<answer> [1, 2] </answer>"], ["default"])
            assert (completions[0][0]["content"], kwargs["problem"]) == ("a", ["Where?"])
            return [kwargs.get("image_grid_thw")[0][2] * 14 / Image.open(kwargs.get("image_path")[0][0]).width]
        """,
    )
    (image := picture(0, 42, 30)).save("a.png")
    of = sample("Where?", ["a.png" if on_disk else image], "[1, 2]")
    assert scores("grounding.py:scale", ["a"], of, resized_size=(84, 56)) == [2]


def test_time_r1_gets_strings_and_the_interval_as_numbers():
    def late(completions, solution, **kwargs):
        rows = zip(completions, solution, kwargs.get("durations"), strict=True)
        return [(float(text.strip()) - start) / duration for text, (start, _), duration in rows]

    assert scores(late, of=record("[1.0, 4.0]", timestamp=[1.0, 4.0], duration=10)) == [0, 0.1]


@pytest.mark.parametrize(
    ("function", "plain_text"),
    [
        (lambda completions: [text.isalpha() for text in completions], False),
        (lambda completions: [chat[0]["content"] == "a" for chat in completions], True),
        (lambda completions: [[*chat[0].values()][1].strip() == "a" for chat in completions], False),
        (
            lambda completions, solution: [c[0]["content"] != solution[0].split("<answer>")[1][1] for c in completions],
            False,
        ),
    ],
)
def test_a_wrong_guess_at_the_form_is_mended_on_the_first_call(function, plain_text):
    assert scores(function, ["a", "1"], replace(record(), plain_text=plain_text)) == [1, 0]


def test_a_function_that_reads_the_first_problem_type_gets_one_type_at_a_time():
    def accuracy(completions, **kwargs):
        worth = {"OCR": 1, "numerical": 10}[kwargs["problem_type"][0]]
        return [worth * len(chat[0]["content"]) for chat in completions]

    samples = [record(problem_type=kind) for kind in ("OCR", "numerical", "OCR")]
    assert run(accuracy, rollouts_of(["a", "ab", "abc"], samples))[0].reward.tolist() == [1, 20, 3]


def test_a_function_that_opens_the_tag_itself_can_go_without_the_prefill():
    reward = FunctionReward(lambda solution_str: Score(len(solution_str), [Span((0, 1), 1)]), prefill=False)
    assert reward([Completion("<think>ab", record(), prefill="<think>")]) == [Score(2, [Span((7, 8), 1)])]
