import numpy as np
import pytest
from mmrl.datamodules import load_image, read_samples

from mmrl.utils.errors import ConfigError, RecordError
from tests.helpers import picture, shared, write_jsonl

IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}


@pytest.fixture
def read(tmp_path):
    picture(0).save(tmp_path / "a.png")
    return lambda record: read_samples(write_jsonl(tmp_path / "d.jsonl", [{"problem": "first"}, record]))[1]


@pytest.mark.parametrize(
    "record",
    [
        {"problem": "<image>What?", "images": ["a.png"], "answer": "7"},
        {"question": "What?", "image": "a.png", "answer": 7, "videos": []},
        {"prompt": [{"role": "user", "content": "What?"}], "images": None, "image": "a.png", "solution": "7"},
        {"prompt": [{"role": "user", "content": [{**IMAGE, "text": None}, TEXT]}], "images": ["a.png"], "answer": "7"},
        {"messages": [{"role": "user", "content": [{**IMAGE, "image": "a.png"}, TEXT]}], "answer": "7"},
        {
            "messages": [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "7"}],
            "images": ["a.png"],
            "answer": "7",
        },
    ],
)
def test_each_way_to_write_a_record_gives_the_same_sample(read, record, tmp_path):
    found = read(record)
    assert found.messages == [{"role": "user", "content": [IMAGE, TEXT]}]
    assert (found.images, found.answer, found.id) == ([str(tmp_path / "a.png")], "7", "2")


def test_several_images_stand_where_their_placeholders_do_and_other_columns_are_kept(read):
    found = read({"id": 5, "problem": "<image>What?<image>", "images": ["a.png", "a.png"], "answer": "007", "level": 2})
    assert found.messages[0]["content"] == [IMAGE, TEXT, IMAGE]
    assert (found.id, found.answer, found.columns["level"]) == ("5", "007", 2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": "x", "problem": "?", "images": ["b.png"]}, r"\(id 'x'\): the image 'b.png' does not exist.*media_root"),
        ({"problem": "<image><image>", "images": ["a.png"]}, r"2 <image> mark\(s\), but the record lists 1"),
        ({"problem": "<image>?"}, r"1 <image> mark\(s\), but the record lists 0"),
        ({"problem": "?", "audios": ["a.wav"]}, "'audios' holds media that would not be read"),
        ({"problem": "?", "figure": "a.png"}, "'figure' holds media that would not be read"),
        ({"problem": "?", "image": "https://example.invalid/a.png"}, "is a URL"),
        ({"problem": "?", "images": [None]}, "None is not an image"),
        ({"text": "?"}, "no prompt.*it has text"),
        ({"prompt": [{"role": "user", "content": 5}]}, "a message holds 5"),
        ({"prompt": [{"role": "assistant", "content": "hi"}]}, "no message with the role 'user'"),
        (["?"], "a record must be an object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(read, record, message):
    with pytest.raises(RecordError, match=rf"d\.jsonl:2.*{message}"):
        read(record)


def test_line_numbers_survive_a_byte_order_mark_blank_lines_and_crlf(tmp_path):
    (tmp_path / "d.jsonl").write_bytes(b'\xef\xbb\xbf{"problem": "caf\xc3\xa9"}\r\n\r\n{"problem": \r\n')
    samples = read_samples(tmp_path / "d.jsonl")
    assert (len(samples), samples[0].question) == (2, "café")
    with pytest.raises(RecordError, match=r"d\.jsonl:3: this line cannot be read"):
        samples[-1]


def test_media_root_replaces_the_files_folder(tmp_path):
    (tmp_path / "media").mkdir()
    picture(0).save(tmp_path / "media/a.png")
    path = write_jsonl(tmp_path / "d.jsonl", [{"problem": "?", "images": ["a.png"]}])
    assert read_samples(path, tmp_path / "media")[0].images == [str(tmp_path / "media/a.png")]


def test_a_dataset_laid_out_as_on_the_hub(tmp_path):
    import datasets

    features = datasets.Features(problem=datasets.Value("string"), images=datasets.List(datasets.Image()))
    rows = {"problem": ["<image>a", "b", "<image><image>c"], "images": [[picture(0)], [], [picture(1), picture(2)]]}
    for split, count in (("train", 3), ("test", 1)):
        table = datasets.Dataset.from_dict(rows, features).select(range(count))
        table.to_parquet(tmp_path / f"set/data/{split}-00000-of-00001.parquet")
    samples = read_samples(f"{tmp_path}/set@train")
    assert [len(each.images) for each in samples] == [1, 0, 2]
    assert np.array_equal(load_image(samples[2].images[1]), picture(2))
    assert len(read_samples(f"{tmp_path}/set@test")) == 1
    with pytest.raises(ConfigError, match="has the splits train, test"):
        read_samples(tmp_path / "set")


def test_the_geometry3k_samples_read():
    samples = read_samples(shared("samples/geometry3k/problems.jsonl"))
    assert [load_image(each.images[0]).mode for each in samples] == ["RGB"] * 10
    assert (samples[3].question, samples[3].answer) == ("Find $x$.", "48")


def test_the_digit_splits_share_no_image_and_hold_every_digit():
    splits = [list(read_samples(f"builtin:digits@{split}")) for split in ("train", "val", "test")]
    assert [{each.answer for each in split} for split in splits] == [set("0123456789")] * 3
    assert len({each.images[0].tobytes() for split in splits for each in split}) == 1797
