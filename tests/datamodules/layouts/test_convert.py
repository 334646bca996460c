import base64
import pickle
from itertools import cycle

import numpy as np
import pytest
import torch
from mmrl.datamodules import ImageDataModule, load_image, read_samples

from mmrl import GRPO
from mmrl.utils.errors import ConfigError, RecordError
from tests.datamodules.examples import FILE_TYPES, LAYOUTS, PROBLEMS, expected, model_inputs, records_of, write_images
from tests.helpers import fit, make_module, picture, write_jsonl


@pytest.fixture
def read(tmp_path):
    write_images(tmp_path)
    (tmp_path / "a.mp4").touch()
    return lambda record, **options: read_samples(write_jsonl(tmp_path / "d.jsonl", [record]), **options)[0]


def chat(sample):
    return [(m["role"], "".join(p.get("text", f"[{p['type']}]") for p in m["content"])) for m in sample.messages]


def turns(*values):
    return [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]


@pytest.fixture(scope="module")
def prepare(tiny):
    """Gives all that the model gets from a dataset."""
    preparer = make_module(GRPO, tiny()).preparer

    def run(samples):
        prompts = list(map(ImageDataModule()._dataset(samples, preparer).__getitem__, range(len(samples))))
        return [(p.text, p.ids.tolist(), p.positions.tolist(), [each.digests for each in p.media]) for p in prompts]

    return run


@pytest.fixture(scope="module")
def reference(prepare, tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("reference"))
    return prepare(read_samples(FILE_TYPES["JSONL"](folder, records_of("EasyR1"))))


@pytest.mark.parametrize("file_type", FILE_TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_file_type_gives_the_same_prompts(tmp_path, prepare, reference, layout, file_type):
    samples = read_samples(FILE_TYPES[file_type](write_images(tmp_path), records_of(layout)))
    assert model_inputs(samples) == model_inputs(pickle.loads(pickle.dumps(samples))) == expected(tmp_path)
    assert [each.id for each in samples] == ["1", "2", "3"]
    assert prepare(samples) == reference
    texts = "".join(text for text, *_ in reference)
    assert all(question in texts and answer not in texts for question, _, answer in PROBLEMS)


def test_each_layout_and_each_file_type_trains_the_same_step(tmp_path, tiny):
    gradients = {}
    for layout, file_type in zip(cycle(LAYOUTS), FILE_TYPES):
        source = FILE_TYPES[file_type](write_images(tmp_path / str(len(gradients))), records_of(layout))
        module = make_module(GRPO, tiny(), max_new_tokens=2)
        recorder = fit(module, data=ImageDataModule(source, batch_size=3, num_workers=0))
        gradients[layout, file_type] = recorder.gradients[0]
    first = gradients["EasyR1", "JSONL"]
    assert first.norm() > 0
    assert [case for case, gradient in gradients.items() if not torch.equal(gradient, first)] == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rewards_get_every_field_but_the_media_as_it_was_written(read, layout):
    record = records_of(layout)[0]
    kept = {name: value for name, value in record.items() if name not in ("image", "images", "videos")}
    assert read(record).columns == kept | ({"solution": "007"} if layout == "VLM-R1" else {})


def test_a_dataset_object_with_embedded_images_and_answers_of_mixed_types(tmp_path):
    import datasets

    features = datasets.Features(problem=datasets.Value("string"), image=datasets.Image())
    rows = {"problem": ["a", "b"], "image": [picture(0), picture(1)]}
    if hasattr(datasets, "Json"):
        features["answer"], rows["answer"] = datasets.Json(), [[1, 2], "x"]
    dataset = datasets.Dataset.from_dict(rows, features)
    dataset.to_parquet(tmp_path / "d.parquet")
    for samples in (read_samples(dataset), read_samples(tmp_path / "d.parquet")):
        assert np.array_equal(load_image(samples[1].images[0]), picture(1))
        assert "answer" not in rows or [each.answer for each in samples] == ["[1, 2]", "x"]
    shouted = dataset.with_transform(lambda batch: {**batch, "problem": [text.upper() for text in batch["problem"]]})
    assert read_samples(shouted)[1].question == "B"


@pytest.mark.parametrize("encode", [lambda text: f"data:image/png;base64,{text}", str, lambda text: {"url": text}])
def test_an_image_in_base64(read, tmp_path, encode):
    source = encode(base64.b64encode((tmp_path / "images/0.png").read_bytes()).decode())
    part = {"type": "image_url", "image_url": source}
    for record in ({"problem": "?", "image": source}, {"messages": [{"role": "user", "content": [part, "?"]}]}):
        assert np.array_equal(load_image(read(record).images[0]), picture(0, 56, 56))


@pytest.mark.parametrize(
    "record",
    [
        {"problem": "<video>Why?", "videos": ["a.mp4"], "images": []},
        {"prompt": [{"role": "user", "content": "<video>Why?"}], "videos": [{"video": "file://a.mp4", "fps": None}]},
        {"messages": [{"role": "user", "content": "Why?"}], "video": "a.mp4"},
        {"messages": [{"role": "user", "content": [{"type": "video", "video": "a.mp4", "text": None}, "Why?"]}]},
        {"problem": "Why?", "data_type": "video", "path": "./a.mp4"},
        {"video": ["a.mp4"], "conversations": turns("<image>Why?", "So.")},
        {"problem": "Why?", "video": "a.mp4", "start": 1, "end": 2, "fps": 30, "video_url": "https://example.invalid"},
    ],
)
def test_each_way_to_name_a_video(read, tmp_path, record):
    found = read(record)
    assert (chat(found), found.images, found.videos) == ([("user", "[video]Why?")], [], [str(tmp_path / "a.mp4")])


def test_a_videos_frames_and_times_come_from_its_record(read, tmp_path):
    frames, clip = ["images/0.png", "images/1.png"], str(tmp_path / "a.mp4")
    listed = [{"video": [str(tmp_path / each) for each in frames], "frame_rate": 4}]
    assert read({"problem": "?", "video": frames, "fps": 4}).videos == listed
    assert read({"problem": "?", "videos": [{"video": frames, "fps": 4}], "frame_rate": 9}).videos == listed
    record = {"problem": "?", "videos": ["a.mp4", {"video": "a.mp4", "start": 0}], "video_start": "1.5", "stop": 3}
    assert read(record, columns={"video_end": "stop"}).videos == [
        {"video": clip, "start": 1.5, "end": 3},
        {"video": clip, "start": 0, "end": 3},
    ]


@pytest.mark.parametrize(
    ("question", "options", "added"),
    [
        ("Which?", ["A. Salt", "B. Basil"], True),
        ("Salt or Basil?", ["Salt", "Basil"], True),
        ("Which?", {"A": "Salt", "B": "Basil", "C": None}, True),
        ("Which? (A) Salt (B) Basil", ["Salt", "Basil"], False),
        ("Which? A. Salt B. Basil", ["A. Salt", "B. Basil"], False),
    ],
)
def test_options_are_listed_under_the_question_once(read, question, options, added):
    found = read({"problem": question, "options": options})
    assert found.question == question + "\nOptions:\nA. Salt\nB. Basil" * added


@pytest.mark.parametrize(
    ("value", "answer"), [(4, "4"), (0, "0"), ([40.5, 60], "[40.5, 60]"), ("<answer>é</answer>", "é"), (False, "false")]
)
def test_the_last_turn_of_a_conversation_is_its_answer(read, value, answer):
    found = read({"system": "Be brief.", "conversations": turns("One?", 1, "Two?", value)})
    assert chat(found) == [("system", "Be brief."), ("user", "One?"), ("assistant", "1"), ("user", "Two?")]
    assert (found.answer, found.columns["solution"]) == (answer, value)


@pytest.mark.parametrize("reply", [[], [{"role": "assistant", "content": "<bbox>"}]])
def test_grounding_placeholders_are_filled_and_the_box_stays_out_of_the_prompt(read, reply):
    messages = [{"role": "user", "content": "<image>Find <ref-object>."}, *reply]
    objects = {"ref": ["the left mug"], "bbox": [[40.5, 60, 180, 220]]}
    found = read({"messages": messages, "images": ["images/0.png"], "objects": objects})
    assert (chat(found), found.answer) == ([("user", "[image]Find the left mug.")], "[40.5, 60, 180, 220]")


def test_only_trls_text_layout_is_plain_text(read):
    assert read({"prompt": "2 + 2 ="}).plain_text
    assert not read({"prompt": "2 + 2 =", "images": []}).plain_text
    assert not read({"problem": "2 + 2 ="}).plain_text


def test_columns_can_be_mapped(read, tmp_path):
    record = {"Query": "Why?", "prompt": "no", "pic": "images/0.png", "meta": {"gold": 3}, "answer": "no", "key": "k"}
    found = read(record, columns={"prompt": "query", "images": "pic", "answer": "meta.gold", "id": "key"})
    assert (chat(found), found.answer, found.id) == ([("user", "[image]Why?")], "3", "k")
    assert set(found.columns) == {"Query", "prompt", "meta", "answer", "key"}
    assert read({"problem": "?", "figure": "a.png"}, columns={"images": None}).images == []


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": "lable"}, "no record of .* has that column. Did you mean label"),
        ({"image": "label"}, "has the role 'image'. Did you mean images"),
        ({"prompt": None}, "must map prompt to a column"),
        ({"prompt": "label", "answer": "Label"}, "would show the model the answer"),
    ],
)
def test_a_mapping_that_cannot_work_is_rejected(read, columns, message):
    with pytest.raises(ConfigError, match=message):
        read({"problem": "?", "label": 1}, columns=columns)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"problem": "?", "path": "a.mp4"}, "'path' holds media that would not be read.*{videos: path}"),
        ({"problem": "?", "image": "images/0.png", "image_2": "images/1.png"}, "'image_2' holds media"),
        ({"problem": "?", "image": "images/0.png", "video_path": "a.mp4"}, "'video_path' holds media"),
        ({"problem": "?", "data_type": "video"}, "has no 'path'"),
        ({"problem": "?", "data_type": "clip", "path": "a.mp4"}, "data_type is 'clip'.*Write image or video"),
        ({"problem": "<image>?", "videos": ["a.mp4"]}, r"1 <image> mark\(s\), but the record lists 0"),
        ({"problem": "?", "videos": ["b.mp4"]}, "the video 'b.mp4' does not exist"),
        ({"problem": "?", "video": "a.mp4", "video_start": "soon"}, "start must be a number"),
        ({"problem": "?", "Answer": 1, "answer": 2}, "'Answer' and 'answer' differ only"),
        ({"problem": " "}, "no prompt"),
        ({"problem": 5}, "the prompt holds 5"),
        ({"problem": "\ud83d"}, "half a character"),
        ({"problem": "<bbox>?", "objects": {"ref": ["a"]}}, "more <bbox> placeholders"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "a message holds"),
    ],
)
def test_a_record_that_would_be_misread_is_rejected(read, record, message):
    with pytest.raises(RecordError, match=rf"d\.jsonl:1: .*{message}"):
        read(record)


def test_no_record_gives_anything_but_a_sample_or_a_record_error(tmp_path):
    stream = np.random.default_rng(0)
    names = [
        "prompt",
        "messages",
        "conversations",
        "problem",
        "images",
        "image",
        "videos",
        "video",
        "answer",
        "options",
        "objects",
        "path",
        "id",
    ]
    names += [
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "bytes",
        "ref",
        "bbox",
        "fps",
        "start",
        "data_type",
        "system",
        "reward_model",
        "x",
    ]
    atoms = [None, 0, -1.5, True, "", "user", "gpt", "image", "video", "text", "<image>", "<bbox>", "images/0.png"]

    def value(depth):
        kind, size = stream.integers(4 if depth else 1), stream.integers(4)
        if kind < 2:
            return atoms[stream.integers(len(atoms))]
        return [value(depth - 1) for _ in range(size)] if kind == 2 else fields(depth - 1, size)

    def fields(depth, size):
        return {str(stream.choice(names)): value(depth) for _ in range(size)}

    starts = [record for layout in LAYOUTS for record in records_of(layout)]
    records = [starts[index % len(starts)] | fields(3, 2) for index in range(4000)]
    samples, rejected = read_samples(write_jsonl(write_images(tmp_path) / "d.jsonl", records)), 0
    for index in range(len(samples)):
        try:
            assert isinstance(samples[index].answer, str | None)
        except RecordError:
            rejected += 1
    assert 400 < rejected < 3600
