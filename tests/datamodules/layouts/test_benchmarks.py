"""Made-up records in the files and folders that each benchmark ships."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mmrl.datamodules import load_image, read_samples

from mmrl.utils.errors import RecordError
from tests.datamodules.examples import write_table
from tests.datamodules.test_cases import shown
from tests.helpers import picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def png(seed, side=16):
    picture(seed, side, side).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def coded(data):
    return base64.b64encode(data).decode()


@pytest.fixture
def write(tmp_path):
    def write_file(name, records=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".tsv"):
            write_table(path, records, "\t", repr)
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(records), path)
        else:
            path.write_text(json.dumps(records))
        return str(path)

    return write_file


def test_vlmevalkit_with_several_images_a_later_row_and_options_that_look_like_values(write):
    large = png(1) + bytes(2**20)
    row = {"question": "<image 2> or <image 1>?", "A": "[0,1]", "B": "None", "answer": "B", "image_path": "x.png"}
    rows = [
        {"index": 1000007, "image": 7, **row},
        {"index": 7, "image": [coded(png(0)), coded(large)], **row},
        {"index": 8, "image": 9, **row},
        {"index": 10, "image": 7, **row, "A": "", "B": "", "answer": ["24/7", "3.429"]},
    ]
    samples = read_samples(write("d.tsv", rows))
    for sample in samples[:2]:
        assert shown(sample) == "[image] or [image]?\nOptions:\nA. [0,1]\nB. None"
        assert sample.images == [large, png(0)]
    assert (samples[0].id, samples[3].options, samples[3].answer) == ("1000007", {}, '["24/7", "3.429"]')
    with pytest.raises(RecordError, match=r"d\.tsv:4.*its image '9' is neither a file nor the index"):
        samples[2]


@pytest.mark.parametrize(
    "fields",
    [
        {"video": "x1", "video_path": "./clips/x1.mp4", "subtitle_path": "x1.srt", "candidates": ["A. up", "B. down"]},
        {"video": "x1", "prefix": "./clips", "suffix": ".mp4", "candidates": ["up", "down"], "dim": "direction"},
    ],
)
def test_vlmevalkit_with_videos(write, fields):
    clip = write("clips/x1.mp4")
    (sample,) = read_samples(write("d.tsv", [{"index": 0, "question": "Which way?", "answer": "B", **fields}]))
    assert (sample.videos, sample.options) == ([clip], {"A": "up", "B": "down"})


def test_vlmevalkit_with_its_images_unpacked(write):
    image = write("images/0.jpg")
    assert read_samples(write("d.tsv", [{"index": 0, "question": "?", "image_path": image}]))[0].images == [image]


def test_mmmu_as_the_hub_has_it(write):
    def record(question, options, answer, count, explanation=""):
        images = {f"image_{n}": {"bytes": png(n), "path": f"{n}.png"} if n <= count else None for n in range(1, 8)}
        texts = {"question": question, "options": options, "answer": answer, "explanation": explanation}
        return {"id": "validation_Art_Theory_3", **texts, **images, "img_type": "['Paintings']"}

    records = [
        record("Like <image 1>?", "['<image 3>', '<image 2>']", "A", 3),
        record("Is <image 2> as <image 2>?", "[]", "['MgS', 'magnesium sulfide']", 3, "See <image 3>."),
        record("<image 1>", "[\"it's $\\\\frac{1}{2}$\", 'b']", "?", 1),
        record("<image 2>", "[]", "1", 1),
    ]
    samples = read_samples(write("d.parquet", records))
    choice, free, hidden = samples[:3]
    assert (shown(choice), choice.images) == ("Like [image]?\nOptions:\nA. [image]\nB. [image]", [*map(png, (1, 3, 2))])
    assert (shown(free), free.images) == ("[image]Is [image] as [image]?", [*map(png, (1, 2, 2))])
    assert (free.answer, free.options, hidden.answer) == ('["MgS", "magnesium sulfide"]', {}, None)
    assert hidden.options == {"A": r"it's $\frac{1}{2}$", "B": "b"}
    assert choice.columns["subject"] == "Art_Theory"
    assert "image_1" not in choice.columns
    with pytest.raises(RecordError, match="names <image 2>, but the record has no such image"):
        samples[3]


def test_mathvista_from_its_repository_and_from_the_hub(write):
    write("images/1.jpg")
    free = {"question": "How long?", "image": "images/1.jpg", "choices": None, "unit": "cm", "precision": 1}
    free |= {"answer": "1.2", "pid": "1", "metadata": {"task": "geometry", "context": "diagram"}}
    choice = free | {"choices": ["C", "A"], "unit": None, "precision": None, "answer": "A", "pid": "2"}
    first, second = read_samples(write("testmini.json", {"1": free, "2": choice}))
    assert first.question == "How long? (Unit: cm)\nRound the answer to 1 decimal place."
    assert (first.columns["task"], second.id, second.options[second.answer]) == ("geometry", "2", "A")
    hub = {"image": "absent.jpg", "decoded_image": {"bytes": png(0), "path": None}}
    query = "Hint: Give a letter.\nQuestion: How long?\nChoices:\n(A) C\n(B) A"
    (sample,) = read_samples(write("d.parquet", [choice | hub | {"query": query}]))
    assert (sample.question, sample.answer, "decoded_image" in sample.columns) == (query, "B", False)
    assert np.array_equal(load_image(sample.images[0]), picture(0, 16, 16))


def test_mvbench_finds_each_tasks_folder_and_cuts_its_videos(write, tmp_path):
    clip, other = write("video/star/Charades_v1_480/v.mp4"), write("video/perception/videos/v.mp4")
    frames = [write(f"video/tvqa/frames_fps3_hq/show/{n:05}.jpg") for n in range(1, 10)]
    record = {"video": "v.mp4", "question": "?", "candidates": ["b", "a"], "answer": "a"}
    write("json/action_sequence.json", [record | {"start": 1.5, "end": 17}])
    write("json/character_order.json", [record])
    write("json/episodic_reasoning.json", [record | {"video": "show", "start": 1, "end": 2}])
    for root in (None, tmp_path, tmp_path / "video"):
        samples = read_samples(tmp_path / "json", root)
        assert [each.videos[0] for each in samples] == [
            {"video": clip, "start": 1.5, "end": 17},
            other,
            {"video": frames[2:6], "frame_rate": 3},
        ]
    assert (samples[1].columns["task_type"], samples[1].answer) == ("character_order", "B")


def test_video_mme_flat_and_by_video(write):
    clip = write("data/f-Jv_8.mp4")
    video = {"video_id": "001", "duration": "short", "url": "https://example.invalid/watch?v=f", "videoID": "f-Jv_8"}
    asked = [{"question_id": f"001-{n}", "question": "?", "options": ["A. x", "B. y"], "answer": "A"} for n in (1, 2)]
    flat = write("videomme/test.parquet", [video | each for each in asked])
    for path in (flat, write("d.json", [video | {"questions": asked}])):
        found = [(each.id, each.videos, each.columns["duration"]) for each in read_samples(path)]
        assert found == [("001-1", [clip], "short"), ("001-2", [clip], "short")]
    with pytest.raises(RecordError, match="does not exist"):  # a root that the user gives is not left
        read_samples(flat, Path(flat).parent)[0]
    assert read_samples(flat, columns={"videos": None})[0].videos == []


def test_tempcompass_from_its_repository_and_from_the_hub(write):
    clip = write("videos/104_reverse.mp4")
    asked = {"question": "Which?\nCaption A: It rises.\nCaption B: It falls.", "answer": "Caption B: It falls."}
    nested = write("questions/caption_matching.json", {"104_reverse": {"speed": [], "direction": [asked]}})
    for path in (nested, write("d.parquet", [{"video_id": "104_reverse", "dim": "direction", **asked}])):
        (sample,) = read_samples(path)
        assert (sample.question, sample.videos, sample.columns["dim"]) == (asked["question"], [clip], "direction")
        assert sample.options == {"A": "It rises.", "B": "It falls."}


def test_a_bad_record_among_keyed_ones_is_named_by_its_key(write):
    samples = read_samples(write("d.json", {"a": {"question": "?"}, "b": {"text": "?"}}))
    assert samples[0].id == "a"
    with pytest.raises(RecordError, match=r"d\.json, at 'b'.*no prompt"):
        samples[1]
