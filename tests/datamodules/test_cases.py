"""Each file of ``cases/``, from the file to the prompt and the reward."""

import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from mmrl.datamodules import VideoDataModule, load_image, read_samples

from mmrl.policy.loading import load_adapter
from mmrl.policy.preparer import Preparer
from mmrl.rewards import BoxIoU, Completion, ExactAnswer, MultipleChoice
from mmrl.utils.errors import MMRLError, RecordError
from tests.helpers import read_jsonl, shared
from tests.tiny import VIDEO_FAMILIES

CASES = Path(__file__).parent / "cases"
COLOURS = "\nOptions:\nA. blue\nB. red"
adapter_of = cache(load_adapter)

pytestmark = pytest.mark.filterwarnings("error:.*looks like:UserWarning")


def read(name, **options):
    """A case that names a sample finds it from the shared copy of its folder."""
    text = (CASES / name).read_text("utf-8")
    root = shared("cases/data") if "../../samples" in text else shared("samples/clips") if "bikes" in text else None
    return read_samples(CASES / name, root, **options)


def shown(sample):
    return "|".join("".join(p.get("text", f"[{p['type']}]") for p in m["content"]) for m in sample.messages)


def score(reward, text, sample):
    found = reward.score(Completion(text, sample, original_size=(64, 64)))
    return getattr(found, "total", found)


def prompt_of(model_name, samples, adapter=None, responses="unused", **options):
    preparer = Preparer(adapter or adapter_of(model_name), None, responses=responses)
    prompt = VideoDataModule(**options)._dataset(samples, preparer)[0]
    if isinstance(prompt, MMRLError):
        raise prompt
    return prompt


@pytest.mark.parametrize(
    ("name", "prompts", "answers"),
    [
        (
            "vlmevalkit.tsv",
            [
                f"[image]Hint: Look at the middle.\nWhat colour is the dot?{COLOURS}\nC. green",
                "[image]What shape is it?\nOptions:\nA. a disc\nB. a square",
            ],
            ["B", "A"],
        ),
        ("prompt-with-options.jsonl", [f"[image]What colour is the dot?{COLOURS}"], ["B"]),
        (
            "options-with-initials.jsonl",
            ["[image]Which one grows on this plate?\nOptions:\nA. E. coli\nB. S. aureus\nC. B. subtilis"],
            ["A"],
        ),
        ("mmmu.jsonl", [f"What colour is the dot in [image]?{COLOURS}\nC. green"], ["B"]),
        ("mvbench.json", ["[video]What do they ride?\nOptions:\nA. Horses.\nB. Bicycles."], ["Bicycles."]),
        ("video-mme.jsonl", ["[video]What do they ride?\nOptions:\nA. Horses.\nB. Bicycles."], ["B"]),
        ("video-holmes.json", ["[video]What do they ride?\nOptions:\nA. Horses\nB. Bicycles"], ["B"]),
        (
            "mathvista.json",
            [f"[image]What colour is the dot?{COLOURS}", "[image]How many dots are there?"],
            ["red", "1"],
        ),
        ("tempcompass.json", ["[video]Do they ride bicycles?", "[video]Do they fly upward?"], ["yes", "no"]),
        ("swift-query.jsonl", ["[image]What colour is the dot?"], ["red"]),
        ("system-beside-text.jsonl", ["Answer in one word.|[image]What colour is the dot?"], ["red"]),
    ],
)
def test_the_prompt_and_the_reference(name, prompts, answers):
    samples = list(read(name))
    assert (list(map(shown, samples)), [each.answer for each in samples]) == (prompts, answers)
    for sample in samples:
        assert sample.options == dict(re.findall(r"\n([A-C])\. (.*)", sample.question))
        assert [Path(each).name for each in sample.videos] == ["bikes.mp4"] * ("[video]" in prompts[0])
        assert [load_image(each).mode for each in sample.images] == ["RGB"] * ("[image]" in prompts[0])
    assert [each["role"] for each in samples[0].messages] == ["system"] * name.startswith("system") + ["user"]


def test_a_row_takes_the_image_of_the_row_that_it_names():
    samples = read("vlmevalkit.tsv")
    assert np.array_equal(load_image(samples[1].images[0]), load_image(samples[0].images[0]))
    assert [each.columns["category"] for each in samples] == ["colour", "shape"]


def test_tempcompass_keys_are_the_clip_and_the_category():
    assert [each.columns["category"] for each in read("tempcompass.json")] == ["action", "direction"]


@pytest.mark.parametrize("name", ["video-mme.jsonl", "video-holmes.json", "tempcompass.json"])
def test_a_record_whose_clip_is_not_found_is_refused(name):
    with pytest.raises(RecordError, match=r"the video 'bikes' does not exist.*--data\.media_root"):
        read_samples(CASES / name)[0]


def test_a_bare_number_is_ambiguous_until_its_base_is_given():
    with pytest.warns(UserWarning, match=r"ambiguous.*from 0 or from 1.*--data\.answer_index_base"):
        assert shown(read("choices.jsonl")[0]) == f"[image]What colour is the dot?{COLOURS}\nC. green"
    assert [read("choices.jsonl", answer_index_base=base)[0].answer for base in (0, 1)] == ["B", "A"]


@pytest.mark.parametrize(
    ("name", "reward", "right", "wrong"),
    [
        ("mvbench.json", MultipleChoice(), "B", "A"),
        ("mathvista.json", MultipleChoice(), "B", "A"),
        ("options-with-initials.jsonl", MultipleChoice(), "E. coli", "B. subtilis"),
        ("several-answers.jsonl", ExactAnswer(), "disc", "square"),
        ("swift-unit-boxes.jsonl", BoxIoU("original", "xyxy"), "[12, 12, 52, 52]", "[0, 0, 1, 1]"),
    ],
)
def test_the_right_answer_scores_1(name, reward, right, wrong):
    assert [score(reward, text, read(name)[0]) for text in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "good", "message"),
    [
        ("single-backslash.jsonl", [], r"jsonl:1: .*control character \\b \(backspace\).*as in \\\\boxed"),
        ("spreadsheet-error.csv", ["How many dots?"], r"csv:3: its 'answer' is #DIV/0!, a spreadsheet's error"),
        ("broken-quote.tsv", ['Is it "red"?'], r"tsv:3: this row cannot be read.*stray quote"),
        ("literal-tag.jsonl", [], r"To keep <video> as text, put a backslash before it, or set .*videos: null"),
    ],
)
def test_a_bad_record_is_named_with_its_fix(name, good, message):
    samples = read(name)
    assert [each.question for each in samples[:-1]] == good
    with pytest.raises(RecordError, match=message):
        samples[-1]


def test_a_begun_reply_warns_once_or_is_continued(family):
    with warnings.catch_warnings(record=True, action="always") as caught:
        left_out = [read("reply-begun.jsonl")[0] for _ in range(3)]
    assert ["--data.continue_final_message" in str(each.message) for each in caught] == [True]
    assert "count" not in prompt_of(family, left_out).text
    prompt = prompt_of(family, read("reply-begun.jsonl", continue_final_message=True))
    assert prompt.text.endswith("Let me count.\n<think>")
    assert (prompt.sample.question, prompt.sample.answer) == ("How many dots?", "1")


def test_sft_learns_only_the_rest_of_a_begun_reply(family):
    (record,) = read_jsonl(CASES / "reply-begun.jsonl")
    samples = read_samples([record | {"completion": "One.</think>1"}], CASES, continue_final_message=True)
    (ids,) = prompt_of(family, samples, responses="required").responses
    assert adapter_of(family).tokenizer.decode(ids[:-1]).startswith("One.</think>1")


@pytest.mark.parametrize("template", [None, "{{ content }} Be brief."])
def test_a_tag_can_be_kept_as_text(family, template):
    (record,) = read_jsonl(CASES / "literal-tag.jsonl")
    escaped = read_samples([record | {"problem": record["problem"].replace("<video>", r"\<video>")}], CASES)
    for samples in (escaped, read("literal-tag.jsonl", columns={"videos": None})):
        prompt = prompt_of(family, samples, prompt_template=template)
        assert prompt.sample.question.startswith("Does this page need a <video> element?")
        assert "a <video> element" in adapter_of(family).tokenizer.decode(prompt.ids).replace("\u200b", "")
        assert len(prompt.media) == 1


@pytest.mark.parametrize("kind", VIDEO_FAMILIES)
def test_every_family_is_told_the_time_in_the_whole_video(tiny, kind):
    prompt = prompt_of(tiny(kind), read("cut-clip.jsonl"), num_frames=4, decoder="pyav")
    assert prompt.media[0].times[0] == pytest.approx(4)
    text = adapter_of(tiny(kind)).tokenizer.decode(prompt.ids)
    assert re.search(r"from 4\.0 to 9\.0 seconds|<4\.\d seconds>|Frame from 00:04|<\|end_of_image\|>4", text)


def test_qwens_own_key_for_a_cut_gives_its_tokens_and_a_warning(tiny):
    pytest.importorskip("qwen_vl_utils")
    options = {"qwen_vl_utils": True, "num_frames": 2, "max_pixels": 4096, "decoder": "pyav"}
    assert "from 4.0 to 9.0 seconds" in prompt_of(tiny(), read("cut-clip.jsonl"), **options).text
    record = {"problem": "When?", "videos": [{"video": "bikes.mp4", "video_start": 4}]}
    with pytest.warns(UserWarning, match="counts time from the cut.*write 'start'"):
        assert "seconds" not in prompt_of(tiny(), read_samples([record], shared("samples/clips")), **options).text


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen2_5_vl", {"shortest_edge": 3136, "longest_edge": 400_000}),
        ("qwen3_vl", {"shortest_edge": 65_536, "longest_edge": 400_000}),
        ("smolvlm", {"longest_edge": 512}),
    ],
)
def test_an_images_own_limit_holds(tiny, kind, sizes):
    adapter = load_adapter(tiny(kind), {"size": sizes} | ({"do_image_splitting": True} if kind == "smolvlm" else {}))
    (sample,) = read("verl-image-size.jsonl")
    limited = prompt_of(None, [sample], adapter).media[0].pixels[:, 0].numel()
    sample.image_options = {}
    assert 50_176 / 2 < limited <= 50_176 < prompt_of(None, [sample], adapter).media[0].pixels[:, 0].numel()
