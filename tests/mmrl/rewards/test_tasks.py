import math
import random
from dataclasses import replace

import pytest
import torch

from mmrl.records.rollouts import Sampling
from mmrl.rewards import (
    CCC,
    BoxIoU,
    Completion,
    EmbeddingSimilarity,
    ExactAnswer,
    LengthRange,
    Overlong,
    SetMatch,
    TemporalIoU,
    VideoR1Answer,
)
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.mmrl.rewards.helpers import record, rollouts_of, run


def total(reward, text, reference, **fields):
    score = reward.score(Completion(text, record(reference), **fields))
    return getattr(score, "total", score)


def test_video_r1s_types_are_chosen_for_each_record_of_one_batch():
    cases = [
        ("multiple choice", "B", "B", 1),
        ("multiple choice", "A", "B", 0),
        ("numerical", "1,234.501", "1234.50", 1),
        ("numerical", "3.15", "3.14", 0),
        ("numerical", "3 or 4", "3", 0),
        ("OCR", "the cot sat down", "the cat sat down", 0.75),
        ("OCR", "cat sat down now", "the cat sat down", 0.5),
        ("OCR", "a a a a a a a", "a", 0),
        # Stemmed, 2 of 3 and 2 words are shared and no pair: F is 0.8, 0 and 0.8.
        ("free-form", "dogs are running", "dog runs", 1.6 / 3),
        ("regression", "7.5", "10", 0.75),
        ("regression", "1e2", "-10", 0),
        ("regression", "0", "0", 1),
        ("regression", "far", "10", 0),
        ("regression", "nan", "10", 0),
    ]
    samples = [record(f"<answer>{reference}</answer>", problem_type=kind) for kind, _, reference, _ in cases]
    texts = [f"<think>5</think><answer> {text} </answer>" for _, text, _, _ in cases]
    assert run("VideoR1Answer", rollouts_of(texts, samples))[0].reward.tolist() == pytest.approx([c[3] for c in cases])


def test_a_numerical_reference_that_is_not_one_number_is_matched_as_text():
    rollouts = rollouts_of(["<answer> 1/2 </answer>", "1/3", "1"], [record("1/2", problem_type="numerical")])
    assert run("VideoR1Answer", rollouts)[0].reward.tolist() == [1, 0, 0]


def test_an_unknown_problem_type_names_its_record():
    with pytest.raises(RewardError, match=r"^a.json:3: its 'problem_type' is 'essay'"):
        run("VideoR1Answer", rollouts_of(["1"], [replace(record(problem_type="essay"), origin="a.json:3")]))


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("<think>[0,0,9,9]</think><answer>[5, 0, 15, 10]</answer>", "[0, 0, 10, 10]", 1 / 3),
        ('```json\n[{"bbox_2d": [0, 0, 10, 5], "label": "2 mugs"}]\n```', "[0.0, 0.0, 10.0, 10.0]", 0.5),
        ("(0,0),(10,10)", "[0, 0, 10, 10]", 1),
        ("x1=0, y1=0, x2=5, y2=5", "[0, 0, 10, 10]", 0.25),
        ("[-10, 0, 10, 10]", "[0, 0, 10, 10]", 0.5),
        ("[10, 10, 0, 0]", "[0, 0, 10, 10]", 0),
        ("[20, 20, 30, 30]", "[0, 0, 10, 10]", 0),
        ("[0, 0, 10]", "[0, 0, 10, 10]", 0),
        ("[0, 0, 10, 10] or [0, 0, 10, 10]", "[0, 0, 10, 10]", 0.5),
        ("[[20, 20, 30, 25], [0, 0, 10, 10]]", "[[0, 0, 10, 10], [20, 20, 30, 30]]", 0.75),
        ("[0, 0, 10, 10]", "a mug", None),
    ],
)
def test_box_iou(text, reference, expected):
    assert total(BoxIoU("original", "xyxy"), text, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "text", "reference"),
    [
        (("resized", "xyxy"), "[28, 14, 84, 28]", "[50, 25, 150, 50]"),
        (("0-1000", "xywh"), "[250, 250, 750, 500]", "[50, 25, 100, 25]"),
        (("0-1", "xyxy", "0-1000", "xywh"), "[.25, .25, .5, .25]", "[250, 250, 750, 500]"),
    ],
)
def test_one_box_in_each_frame_and_convention(options, text, reference):
    sizes = {"original_size": (200, 100), "resized_size": (112, 56)}
    assert total(BoxIoU(*options), text, reference, **sizes) == pytest.approx(1)


def test_boxes_are_never_guessed_at():
    with pytest.raises(ConfigError, match="BoxIoU needs frame and reference_convention"):
        RewardSet(["BoxIoU"])
    with pytest.raises(RewardError, match="needs the size of the resized image"):
        total(BoxIoU("resized", "xyxy"), "", "[0, 0, 1, 1]", original_size=(9, 9))
    with pytest.raises(RewardError, match=r"ends before it starts.*xywh"):
        total(BoxIoU("original", "xyxy"), "", "[50, 50, 10, 10]")


def test_temporal_iou_and_its_threshold():
    texts = ["From 10.0s to 20 s", "0:15-0:25", "[12, 20]", "20 to 10", "at 15", "[10, 20], [40, 50]"]
    rollouts, _ = run(TemporalIoU(threshold=0.7), rollouts_of(texts, [record('{"start": 10, "end": 20}')]))
    assert rollouts.reward.tolist() == pytest.approx([1, 1 / 3, 0.8, 0, 0, 0.5])
    assert rollouts.correct.tolist() == [True, False, True, False, False, False]
    assert total(TemporalIoU(), "1:00:00 to 1:01:30.5", "[3600, 3690.5]") == 1


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("<answer>Dog, cat.</answer>", '["cat", "dog"]', 1),
        ("- cat\n- cat\n- fox\n- owl", "cat; dog", 0.4),
        ("['a', 'b']", "b", 2 / 3),
        ("{1, -2}", "[2, 1]", 0.5),
        ('["Paris, France"]', '["Paris, France", "Rome"]', 2 / 3),
        ("[]", "[]", 1),
        ("", "[]", 0),
        ("cat", "[]", 0),
        ("cat", None, None),
    ],
)
def test_set_match(text, reference, expected):
    assert total(SetMatch(), text, reference) == pytest.approx(expected)


def ccc(targets, groups):
    rows = [(group, text) for group, texts in enumerate(groups) for text in texts]
    rollouts = rollouts_of([text for _, text in rows], [record(t) for t in targets], [group for group, _ in rows])
    return run(CCC(), rollouts)[0].reward.tolist()


def test_ccc():
    assert ccc(["1", "2", "5"], [["1", "1"], ["2"], ["5"]]) == pytest.approx([1] * 4)
    assert ccc(["1", "2", "5"], [["0.1"], ["0.1"], ["0.1"]]) == [0] * 3
    # With y = (0, 2): x = (0, 2) gives 1, (4, 2) gives -2 / (1 + 1 + 4), and (mean 2, 2) is constant.
    scores = ccc(["0", "2", "9", "a word"], [["0", "4", "?"], ["2"], ["?"], ["3"]])
    assert scores == pytest.approx([1, -1 / 3, -1, 0, -1, math.nan], nan_ok=True)
    with pytest.warns(UserWarning, match="single target value"):
        assert ccc(["3"], [["1", "3"]]) == [0, 0]


def test_overlong_shaping_leaves_the_verdict_alone():
    rollouts = rollouts_of(["1".ljust(length - 1) for length in (2, 16, 17, 20)])
    rollouts.sampling = Sampling(max_new_tokens=20)
    run([Overlong(weight=2), ExactAnswer()], rollouts)
    assert rollouts.reward.tolist() == [1, 1, 0.5, -1]
    assert rollouts.correct.all()


def test_length_range():
    rollouts = rollouts_of(["a" * (length - 1) for length in (2, 3, 5, 6, 5)])
    rollouts.truncated[-1] = True
    assert run(LengthRange(3, 5), rollouts)[0].reward.tolist() == [0, 1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:'ccc' got a batch")
def test_no_text_makes_a_built_in_fail_or_leave_its_range():
    stream = random.Random(0)
    words = [*'[]{}(),.:-" \n', "1", "0", "9" * 400, "1e999", "٣", "²", "nan", "<answer>", "</answer>", "\\boxed{", "B"]
    texts = ["".join(stream.choices(words, k=stream.randrange(14))) for _ in range(300)]
    texts += [piece * 20_000 for piece in ("[", "9", "1,", "1:", " ", "<answer>", "\\boxed{")]
    cases = [(BoxIoU("0-1", "xywh", "0-1", "xywh"), "[0, 0, 1, 1]", ""), (TemporalIoU(), "[0, 1]", "")]
    cases += [(SetMatch(), "1, 0", ""), (CCC(), "1", "")]
    cases += [(VideoR1Answer(), "1", k) for k in ("multiple choice", "numerical", "OCR", "free-form", "regression")]
    for reward, reference, kind in cases:
        scores = reward([Completion(text, record(reference, problem_type=kind)) for text in texts])
        assert all(-(reward.name == "ccc") <= getattr(score, "total", score) <= 1 for score in scores)


@pytest.mark.pretrained
def test_embedding_similarity():
    state = torch.get_rng_state()
    reward = EmbeddingSimilarity()
    assert torch.equal(state, torch.get_rng_state())
    reference = "A man is playing a guitar."
    texts = [f"<answer>{reference}</answer>", "Someone strums a guitar.", "Taxes rose in May.", "", "word " * 600]
    same, near, far, empty, long = run(reward, rollouts_of(texts, [record(reference)]))[0].reward.tolist()
    assert (same, empty) == (pytest.approx(1), 0)
    assert 0 <= max(far, long) < 0.2 < 0.5 < near < 0.9
    alone = reward([Completion(texts[1], record(reference)), Completion("a", record(None))])
    assert alone == [pytest.approx(near, abs=1e-5), None]


def test_an_encoder_that_cannot_load_is_rejected(tmp_path):
    with pytest.raises(ConfigError, match="Cannot load the encoder"):
        EmbeddingSimilarity(str(tmp_path))
