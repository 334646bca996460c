"""Real models' answers, against the verdicts of the benchmarks that they were given for."""

import pytest

import mmrl.rewards
from mmrl.rewards import Completion
from tests.helpers import read_jsonl, sample, shared


# MMMU-Pro counts six refusals as right, and MathVista five right answers as wrong.
@pytest.mark.parametrize(
    ("name", "most_differing", "most_paid"),
    [("tempcompass-yes-no", 5, 0), ("tempcompass-choice", 20, 1), ("mmmu-pro", 6, 0), ("mathvista-choice", 20, 5)],
)
def test_agreement(name, most_differing, most_paid):
    differing = []
    for line in read_jsonl(shared(f"samples/graded/{name}.jsonl")):
        completion = Completion(line["response"], sample(line["question"], answer=line["reference"]))
        if (getattr(mmrl.rewards, line["reward"])().score(completion) == 1) != line["official"]:
            differing.append(line)
    assert len(differing) <= most_differing
    assert sum(not line["official"] for line in differing) <= most_paid
