from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mmrl.rewards import Completion, MathAnswer
from mmrl.rewards.runtime import pool
from mmrl.utils.worker_process import WorkerProcess
from tests.helpers import read_jsonl, sample, shared


@pytest.fixture(scope="module")
def reward():
    with closing(MathAnswer(timeout=30)) as reward:
        yield reward


def score(reward, text, reference):
    return reward.score(Completion(text, sample("?", answer=reference)))


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("<think>\\boxed{3}</think> So \\boxed{0.5}.", "\\frac{1}{2}", 1),
        ("<answer>\\sqrt{75}</answer>", "5 \\sqrt { 3 }", 1),
        ("<answer>1 + 2x</answer>", "2x + 1", 1),
        ("<answer>2x + 1</answer>", "1", 0),
        ("<answer>3^2</answer>", "9", 1),
        ("<answer>(1, 2)</answer>", "(1,2)", 1),
        ("<answer>B</answer>", "B", 1),
        ("<answer>Yes</answer>", "Yes", 1),
        ("<answer> 12. </answer>", "12", 1),
        ("x = 12", "12", 1),
        ("12 m", "12", 1),
        ("**12**", "12", 1),
        ("60°", "60", 1),
        ("1,200", "1200", 1),
        ("1/2", "0.5", 1),
        ("The length is 12.", "12", 1),
        ("\\boxed{13}", "12", 0),
        ("\\boxed{5}", "5 \\sqrt { 3 }", 0),
        ("", "12", 0),
        ("12", None, None),
    ],
)
def test_equality(reward, text, reference, expected):
    assert score(reward, text, reference) == expected
    assert reward.take_counts() == {"timeouts": 0}


@pytest.fixture
def checks(monkeypatch):
    """The worker and the arguments of each check."""
    seen, call = [], WorkerProcess.call

    def watched(worker, method, *arguments, timeout):
        seen.append((worker, arguments))
        return call(worker, method, *arguments, timeout=timeout)

    monkeypatch.setattr(WorkerProcess, "call", watched)
    return seen


def batch(pairs):
    return [Completion(text, sample("?", answer=reference)) for text, reference in pairs]


def test_a_pair_is_checked_once_and_a_small_batch_starts_no_more_processes(reward, checks, monkeypatch):
    monkeypatch.setattr(pool, "cores_per_rank", lambda: 8)
    pairs = [("So \\boxed{2}.", "2"), ("\\boxed{2}", "3"), ("2", None), ("Thus \\boxed{2}", "2"), ("\\boxed{3}", "3")]
    assert reward(batch(pairs * 40)) == [1, 0, None, 1, 1] * 40
    assert [arguments for _, arguments in checks] == [("2", "\\boxed{2}"), ("3", "\\boxed{2}"), ("3", "\\boxed{3}")]
    assert len({worker for worker, _ in checks}) == 1
    assert reward([]) == []


def test_a_subclass_scores_each_completion_its_own_way(reward):
    class Signed(MathAnswer):
        def score(self, completion):
            return 2 * super().score(completion) - 1

    signed = Signed()
    signed._pool = reward._pool  # which has started already
    assert signed(batch([("1", "1"), ("2", "1")])) == [1, -1]


def test_it_works_off_the_main_thread(reward):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, reward, "\\boxed{2/4}", "0.5").result() == 1


def test_a_completion_is_not_run_as_code(reward, tmp_path):
    assert score(reward, f"\\boxed{{open('{tmp_path}/made', 'w')}}", "1") == 0
    assert not list(tmp_path.iterdir())


def test_the_geometry3k_answers_match_themselves_alone(reward):
    answers = [record["answer"] for record in read_jsonl(shared("samples/geometry3k/problems.jsonl"))]
    for answer, other in zip(answers, answers[1:] + answers[:1], strict=True):
        assert [score(reward, f"\\boxed{{{text}}}", answer) for text in (answer, other)] == [1, 0]


def test_a_large_batch_is_spread_over_the_cores_and_goes_on_in_order_after_a_timeout(reward, checks, monkeypatch):
    monkeypatch.setattr(pool, "cores_per_rank", lambda: 2)
    monkeypatch.setattr(reward, "timeout", 1)
    pairs = [(f"\\boxed{{{number}}}", str(number + (number % 3 > 0))) for number in range(64)]
    runaway = [("\\boxed{9^{9^{9^{9}}}}", "1")]
    assert reward(batch(runaway + pairs + runaway)) == [0, *(number % 3 == 0 for number in range(64)), 0]
    assert [reward.take_counts() for _ in range(2)] == [{"timeouts": 2}, {"timeouts": 0}]
    assert len(checks) == 65
    assert len({worker for worker, _ in checks}) == 2
    assert score(reward, "\\boxed{1}", "1") == 1  # in the process that was killed
