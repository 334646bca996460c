import math

import pytest
import torch

from mmrl import GRPO
from mmrl.rewards import ExactAnswer, Format, Reward, Score, Span, SpanJudge
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.helpers import Checksum, fit, make_module
from tests.mmrl.rewards.helpers import BYTES, rollouts_of, run


class Given(Reward):
    def __init__(self, *scores, **options):
        super().__init__(**options)
        self.scores = scores

    def __call__(self, completions):
        return self.scores


@pytest.mark.parametrize(
    ("text", "spans", "expected"),
    [
        ("abab", [Span("ab", -1)], [-1, -1, 0, 0, 0]),
        ("abcd", [Span((1, 3), 0.5)], [0, 0.5, 0.5, 0, 0]),
        ("abcd", [Span("abc", -1), Span("bcd", -1), Span("zebra", -1)], [-1, -1, -1, -1, 0]),
        ("abcd", [Span("abc", 1), Span("b", 2), Span("cd", -1), Span("a", 0)], [1, 2, -1, -1, 0]),
        ("abcd", [Span((2, 99), 1)], [0, 0, 1, 1, 0]),
        ("a√b", [Span("√", 1)], [0, 1, 1, 1, 0, 0]),
        ("a<mark>b", [Span("ab", 1)], [1, 0, 1, 0]),
    ],
)
def test_a_span_scores_the_tokens_that_overlap_it(text, spans, expected):
    for order in (spans, spans[::-1]):
        rollouts, _ = run(Given(Score(spans=order)), rollouts_of([text]))
        assert rollouts.token_rewards["given"].tolist() == [expected]


def test_scores_and_numbers_mix_in_a_batch_and_the_weight_is_for_the_total():
    reward = Given(Score(1, tokens=torch.tensor([1.0, 2.0])), 3, Score(spans=[Span("z", -1)]), weight=2)
    rollouts, _ = run(reward, rollouts_of(["a", "b", "xyz"]))
    assert rollouts.reward.tolist() == pytest.approx([2, 6, math.nan], nan_ok=True)
    assert rollouts.token_rewards["given"].tolist() == [[1, 2, 0, 0], [0, 0, 0, 0], [0, 0, -1, 0]]
    assert rollouts.token_rewards["given"].dtype == torch.float32


def test_spans_that_cover_nothing_are_counted_and_leave_no_key():
    spans = [Span("absent", -1), Span("", -1), Span((1, 1), -1), Span((5, 9), -1)]
    rollouts, counts = run(Given(Score(1, spans)), rollouts_of(["abc"]))
    assert (rollouts.token_rewards, counts) == ({}, {"given/spans_not_found": 4})


def test_channels_stay_apart():
    first = Score(spans=[Span("a", 1, channel="0"), Span("ab", -1, channel="1")], logs={"0": 1, "1": -1})
    rollouts, _ = run(Given(first, Score(tokens={"0": [0.5, 0.25]}, logs={"0": 1})), rollouts_of(["ab", "c"]))
    assert {key: values.tolist() for key, values in rollouts.token_rewards.items()} == {
        "given/0": [[1, 0, 0], [0.5, 0.25, 0]],
        "given/1": [[-1, -1, 0], [0, 0, 0]],
    }
    assert rollouts.rewards["given/1"].isnan().tolist() == [False, True]


def test_logs_are_unweighted_and_accuracy_decides_what_is_right():
    scores = Score(0.9, logs={"accuracy": True, "read": "4"}), Score(1.5, logs={"acc": 0}), Score(1)
    rollouts, _ = run(Given(*scores, weight=2), rollouts_of(["a", "b", "c"]))
    assert rollouts.correct.tolist() == [True, False, True]
    assert set(rollouts.rewards) == {"given", "given/accuracy", "given/acc"}
    assert rollouts.rewards["given/accuracy"][0] == 1


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (Score(math.nan), "nan for"),
        (Score(tokens=[1]), "1 token scores .* each of its 3 sampled ids"),
        (Score(tokens={"x": [1, math.inf, 0]}), "the token score inf"),
        (Score(spans=["ab"]), "the spans .* list of mmrl.rewards.Span"),
        (Score(spans=[Span("a", None)]), "the span score None"),
        (Score(spans=[Span((2, 1), 1)]), r"a span at \(2, 1\)"),
        (Score(spans=[Span((-1, 1), 1)]), r"a span at \(-1, 1\)"),
        (Score(logs=[1]), "the logs"),
    ],
)
def test_a_malformed_score_is_rejected(score, message):
    with pytest.raises(RewardError, match=f"'given' returned {message}"):
        run(Given(score), rollouts_of(["ab"]))


def test_a_span_judge_flags_tokens_and_leaves_the_total_and_the_verdict_alone(tmp_path):
    (tmp_path / "judge.py").write_text("def faults(c):\n    return [] if c.text == c.sample.answer else ['x', (2, 3)]")
    rewards = [SpanJudge(f"{tmp_path}/judge.py:faults"), ExactAnswer()]
    rollouts, _ = run(rewards, rollouts_of(["1", "xyz"]))
    assert rollouts.token_rewards["span_judge"].tolist() == [[0, 0, 0, 0], [-1, 0, -1, 0]]
    assert (rollouts.reward.tolist(), rollouts.correct.tolist()) == ([1, 0], [True, False])
    assert [reward.scores_tokens for reward in [*rewards, Format()]] == [True, False, False]


def test_a_judge_that_raises_flags_nothing_is_counted_and_warns_once():
    rewards, rollouts = RewardSet([SpanJudge(lambda c: [(0, int(c.text))])]), rollouts_of(["x", "1", "y"])
    with pytest.warns(UserWarning, match="ValueError.*the completion 'x'") as warned:
        rewards(rollouts, BYTES)
    assert len(warned) == 1
    assert rollouts.token_rewards["span_judge"][:, 0].tolist() == [0, -1, 0]
    assert [rewards.take_counts()["span_judge/failures"] for _ in range(2)] == [2, 0]


def test_a_span_judge_that_cannot_work_is_rejected():
    with pytest.raises(RewardError, match=r"returned .a quote. for .* Return a list of quotes"):
        run(SpanJudge(lambda c: "a quote"), rollouts_of(["a"]))
    with pytest.raises(ConfigError, match="SpanJudge needs judge"):
        RewardSet(["SpanJudge"])


def test_spans_reach_the_rollouts_of_a_training_step(tiny):
    module = make_module(GRPO, tiny(), rewards=[Checksum(), SpanJudge(lambda c: [c.text[:1]])])
    (rollouts,) = fit(module).rollouts
    flagged = rollouts.token_rewards["span_judge"] == -1
    assert flagged.any(dim=1).tolist() == [bool(text) for text in rollouts.texts]
    assert not flagged[~rollouts.completion_mask].any()
