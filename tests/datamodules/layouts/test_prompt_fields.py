"""Options, hints and begun replies, and the fields and texts that are named because they cannot be used."""

import warnings

import pytest
from mmrl.datamodules import read_samples
from PIL import Image

from mmrl.utils.errors import ConfigError, RecordError
from tests.datamodules.test_cases import shown
from tests.helpers import picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LISTED = "\nOptions:\nA. x\nB. y"


def read(record, **options):
    return read_samples([record], **options)[0]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("prompt", [{"question": "?"}, {"prompt": "?"}, {"messages": chat("1", "2", "?")}])
@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["x", "y", None]},
        {"Candidates": "['x', 'y']"},
        {"options": '["A. x", "B. y"]'},
        {"options": "A. x\nB. y"},
        {"choices": {"label": ["A", "B"], "text": ["x", "y"]}},
        {"A": "x", "B": "y", "C": None, "answer": "A"},
        {"options": ["x", "y"], "choices": ["x", "y"]},
    ],
)
def test_options_in_any_form_reach_any_prompt(prompt, fields):
    sample = read(prompt | fields)
    assert (sample.question, sample.options) == (f"?{LISTED}", {"A": "x", "B": "y"})


@pytest.mark.parametrize(
    ("question", "answer", "added", "options"),
    [
        ("?\n(a) X.\n(b) Y.", "A", "", {"A": "X.", "B": "Y."}),
        ("?\nA: y\nB: x", "x", "", {"A": "y", "B": "x"}),
        ("?\n- x\n- y", "x", "", {}),
        ("? Choices: x, y", "x", "", {}),
        ("?\n- x\n- y", "A", LISTED, {"A": "x", "B": "y"}),
        ("Which holds?\nA. p\nB. q", "A", LISTED, {"A": "x", "B": "y"}),
    ],
)
def test_options_that_the_question_lists_are_not_listed_twice(question, answer, added, options):
    sample = read({"prompt": chat(question), "options": ["x", "y"], "answer": answer})
    assert (sample.question, sample.options) == (question + added, options)


@pytest.mark.parametrize(
    ("options", "answer"), [(["x", "y"], "0"), (["x", "y"], 2), (["2", "1"], 1), (["x", "y"], [0])]
)
def test_a_number_that_may_be_an_index_is_pointed_out(options, answer):
    with pytest.warns(UserWarning, match="ambiguous"):
        read({"question": "?", "choices": options, "answer": answer})


def test_a_number_that_is_an_option_is_no_index_unless_a_base_is_given():
    for options, answer in [(["2", "1"], "1"), ([2, 1], 1)]:
        record = {"question": "?", "choices": options, "answer": answer}
        assert (read(record).answer, read(record, answer_index_base=1).answer) == ("1", "A")
    with pytest.raises(RecordError, match="its answer is 2, but its 2 options count from 0"):
        read(record | {"answer": 2}, answer_index_base=0)
    with pytest.raises(ConfigError, match="answer_index_base must be 0 or 1"):
        read(record, answer_index_base=2)


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("answer_choices", ["x", "y"], "options"),
        ("option_a", "x", "options"),
        ("a0", "x", "options"),
        ("choices", [{"message": "x"}], "options"),
        ("Hint", "Look up.", "hint"),
        ("system_prompt", "Be brief.", "system"),
        ("image_id", 139, "images"),
        ("figure", picture(0), "images"),
        ("video_name", "v_abc", "videos"),
        ("frames", "clips/7", "videos"),
    ],
)
def test_a_field_that_is_not_used_is_named_once(name, value, role):
    records = [{"problem": "?", name: value, "extra_info": {"index": 1}}] * 3
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(read_samples(records, columns={role: None}))
        assert not caught
        assert [shown(each) for each in read_samples(records)] == ["?"] * 3
    assert [str(each.message).split(" looks like ")[0] for each in caught] == [f"The field {name!r}"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"problem": "?", "meta": {"options": ["x", "y"]}}, "meta.options"),
        ({"problem": "?", "image": picture(0), "mask": "m.png"}, "mask"),
        ({"problem": "?", "A": 1, "B": 2, "answer": 3}, "A"),
        ({"system": "One.", "prompt": [{"role": "system", "content": "Two."}, *chat("?")]}, "system"),
    ],
)
def test_so_is_one_inside_an_object_or_beside_one_that_is_used(fields, name):
    with pytest.warns(UserWarning, match=f"The field '{name}' looks like"):
        read(fields)


def test_notes_and_copies_are_not_named():
    notes = {"image_id": "7", "image_width": 64, "has_hint": True, "a": 1, "b": 2, "hint": "Look up."}
    extra = {"options": ["x", "y"], "image_path": "7.png"}
    read({"prompt": chat(f"Look up. ?{LISTED}"), "image": picture(0), "extra_info": extra, **notes})


def test_a_hint_and_a_system_prompt_can_be_mapped():
    record = {"problem": "<image>?", "image": picture(0), "clue": "Up.", "sys": "Be brief."}
    assert shown(read(record, columns={"hint": "clue", "system": "sys"})) == "Be brief.|[image]Hint: Up.\n?"


def test_a_turn_that_is_the_only_reference_is_never_continued():
    sample = read({"messages": chat("?", "4")}, continue_final_message=True)
    assert (shown(sample), sample.answer) == ("?", "4")
    sample = read({"prompt": chat("?", "It is"), "completion": " 4."}, continue_final_message=True)
    assert (shown(sample), sample.answer, sample.responses[0].text) == ("?|It is", None, "It is 4.")
    with pytest.warns(UserWarning, match="begins the reply"):
        assert read({"messages": chat("?", "<think>")}).answer is None


def test_two_backslashes_before_a_mark_are_a_line_break():
    assert shown(read({"problem": r"a\\<image> \<image>", "image": picture(0)})) == r"a\\[image] <image>"


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": "\frac{1}{3}"},
        {"answer": ["x", "2 \times 3"]},
        {"answer": "\rho"},
        {"problem": "Find \theta."},
        {"problem": "Is $a \neq b$?"},
        {"options": ["\beta", "x"]},
        {"options": ["x", "\frac{1}{2}"]},
        {"options": ["A. \frac{1}{2}", "B. x"]},
        {"solution": "<answer>\frac{1}{2}</answer>"},
        {"options": "['\\vec{a}', 'x']"},
    ],
)
def test_a_latex_command_with_one_backslash_is_a_bad_record(fields):
    with pytest.raises(RecordError, match=r"control character \\[bfnrtv] .*Double each backslash"):
        read({"problem": "?"} | fields)


@pytest.mark.parametrize("text", ["a\tan apple\ttext\tto", "x = 1\neq = 2", "one\r\nright.", "end\fPage 2", r"\frac12"])
def test_ordinary_tabs_and_line_breaks_are_kept(text):
    assert read({"problem": text}).question == text


def test_a_spreadsheets_error_outside_a_table_is_pointed_out():
    with pytest.warns(UserWarning, match="#REF!, a spreadsheet's error"):
        read({"problem": "?", "answer": "#REF!"})


def test_unit_boxes_take_the_upright_size_of_their_own_image(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    picture(0, 40, 20).save(tmp_path / "turned.jpg", exif=exif)
    objects = {"bbox": [[0.5, 0.5], [0, 0, 0.5, 1]], "bbox_type": "norm1", "image_id": [0, 1]}
    record = {"messages": chat("At <bbox>?", "<bbox>"), "images": [picture(0, 10, 30), tmp_path / "turned.jpg"]}
    sample = read(record | {"objects": objects})
    assert (sample.question, sample.answer) == ("At [5, 15]?", "[0, 0, 10, 40]")
    for change, message in [({"bbox_type": "norm"}, "Write real"), ({"bbox": [[9, 9]]}, "no box or point in norm1")]:
        with pytest.raises(RecordError, match=message):
            read(record | {"objects": objects | change})
