from pathlib import Path

import numpy as np
import pytest
from mmrl.datamodules import ImageDataModule, load_image, read_samples

from mmrl.utils.errors import RecordError
from tests.datamodules.examples import FILE_TYPES
from tests.helpers import picture

THOUGHT = "<think>It is round.</think>\n<answer>B</answer>"
WHY = [{"role": "user", "content": "Why?"}]


def said(content, **more):
    return [{"role": "assistant", "content": content, **more}]


def read(record, **options):
    sample = read_samples([record], **options)[0]
    return sample.question, sample.answer, [(each.text, each.score) for each in sample.responses]


@pytest.mark.parametrize(
    ("record", "answer", "response"),
    [
        ({"messages": WHY + said(THOUGHT), "solution": "B"}, "B", THOUGHT),
        ({"messages": WHY + said("<answer>B</answer>")}, "B", "<answer>B</answer>"),
        ({"messages": WHY + said([{"type": "text", "text": "So."}])}, "So.", "So."),
        ({"messages": WHY + said("So") + said(" it is.")}, "So it is.", "So it is."),
        ({"messages": WHY + said("So.", reasoning_content="Hm.")}, "So.", "<think>\nHm.\n</think>\n\nSo."),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": [1, 2]}]}, "[1, 2]", "[1, 2]"),
        ({"prompt": WHY, "completion": said(THOUGHT)}, None, THOUGHT),
        ({"prompt": "Why?", "completion": "[1,2]"}, None, "[1,2]"),
        ({"query": "Why?", "response": "So.", "history": [["Is it?", "Yes."]]}, "So.", "So."),
        ({"problem": "Why?", "process": "<think>It is round.</think>", "solution": "<answer>B</answer>"}, "B", THOUGHT),
    ],
)
def test_the_response_of_each_layout_is_whole(tmp_path, record, answer, response):
    assert read(record) == ("Why?", answer, [(response, None)])
    for file_type in ("JSONL", "CSV"):
        assert [each.text for each in read_samples(FILE_TYPES[file_type](tmp_path, [record]))[0].responses] == [
            response
        ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "Sod it."},
        {"prompt": WHY, "chosen": said("So."), "rejected": said("Sod it.")},
        {"chosen": WHY + said("So."), "rejected": WHY + said("Sod it.")},
        {"chosen": "Why? So.", "rejected": "Why? Sod it."},
        {"prompt": "Why?", "chosen": WHY + said("So."), "rejected": WHY + said("Sod it."), "messages": WHY},
        {"messages": WHY + said("So."), "rejected_response": "Sod it."},
        {"messages": WHY + said("So."), "rejected_response": said("Sod it.")},
        {"messages": WHY + said("So."), "rejected_messages": WHY + said("Sod it.")},
        {"query": "Why?", "response": "So.", "rejected_response": "Sod it."},
        {"messages": WHY, "chosen": {"from": "gpt", "value": "So."}, "rejected": {"from": "gpt", "value": "Sod it."}},
    ],
)
def test_a_preference_pair_gives_two_scored_responses(record):
    assert read(record)[::2] == ("Why?", [("So.", 1), ("Sod it.", 0)])


def test_sides_with_different_prompts_are_not_a_pair():
    other = [{"role": "user", "content": "How?"}, *said("No.")]
    assert read({"messages": WHY + said("So."), "rejected_messages": other})[2] == [("So.", None)]
    with pytest.raises(RecordError, match="two sides differ"):
        read({"chosen": WHY + said("So."), "rejected": other})


def test_an_unpaired_preference_is_scored_by_its_label():
    assert read({"prompt": "Why?", "completion": "No.", "label": False})[2] == [("No.", 0)]


def test_a_response_is_a_column_of_the_users_choice():
    record = {"problem": "Why?", "answer": "B", "worked": THOUGHT, "worse": "A"}
    assert read(record) == ("Why?", "B", [])
    assert read(record, columns={"response": "answer"}) == ("Why?", "B", [("B", None)])
    assert read(record, columns={"response": "worked", "rejected": "worse"})[2] == [(THOUGHT, 1), ("A", 0)]
    assert read({"messages": WHY + said("So.")}, columns={"response": None}) == ("Why?", "So.", [])


def test_a_list_of_dicts_is_a_dataset(tmp_path):
    picture(1).save(tmp_path / "a.png")
    records = [
        {"problem": "a", "data_type": "image", "path": Path("a.png"), "answer": np.int64(3)},
        {"problem": "b", "images": (picture(0),), "options": np.array(["x", "y"]), "answer": "A"},
    ]
    for train in (records, [records], [{"path": records, "weight": 1}]):
        data = ImageDataModule(train, media_root=tmp_path)
        data.setup("fit")
        first, second = data.samples["train"]
        assert (first.images, first.answer) == ([str(tmp_path / "a.png")], "3")
        assert second.question.endswith("B. y")
        assert np.array_equal(load_image(second.images[0]), picture(0))
    with pytest.raises(RecordError, match="the list, record 1: it has no prompt"):
        ImageDataModule([{"q": "Why?"}]).setup("fit")
