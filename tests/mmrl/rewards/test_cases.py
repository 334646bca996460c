"""Answers that graders are known to get wrong, each with its right score."""

from pathlib import Path

import pytest

import mmrl.rewards
from mmrl.rewards import Completion
from tests.helpers import read_jsonl, sample

CASES = read_jsonl(Path(__file__).with_name("cases.jsonl"))


@pytest.fixture(scope="module")
def graders():
    made = {name: getattr(mmrl.rewards, name)() for name in {case["reward"] for case in CASES}}
    made["MathAnswer"].timeout = 30
    made["AutoAnswer"]._graders[mmrl.rewards.MathAnswer] = made["MathAnswer"]  # one subprocess for both
    yield made
    made["MathAnswer"].close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_case(graders, case):
    record = sample(case.get("question", "?"), answer=case["reference"])
    completion = Completion(case["response"], record, prompt=case.get("prompt", ""), truncated="truncated" in case)
    assert graders[case["reward"]].score(completion) == case["should"]
