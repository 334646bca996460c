"""Prompts under ``qwen_vl_utils``, against ``process_vision_info`` followed by the model's processor."""

import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from mmrl.datamodules import VideoDataModule, read_samples
from packaging.version import Version
from PIL import Image

from mmrl import GRPO
from mmrl.policy.loading import load_adapter
from mmrl.policy.preparer import Preparer
from mmrl.utils.errors import ConfigError, MMRLError, RecordError
from tests.datamodules.clips import write_clip
from tests.helpers import fit, make_module, shared, write_jsonl
from tests.mmrl.policy.oracle import Oracle

QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen2_vl"]  # the last has no adapter of its own
FRAMES = ["0.png", "1.png", "2.png"]
SMALL = {"min_pixels": 4096, "max_pixels": 16384}
# Older releases round Qwen2.5-VL's time step down before they use it.
current = pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="needs transformers 5.27")
adapter_of, oracle_of = cache(load_adapter), cache(Oracle)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A photograph, three frames cut from it, and two videos, of which the second has a variable frame rate."""
    from sklearn.datasets import load_sample_image

    folder = tmp_path_factory.mktemp("media")
    photo = Image.fromarray(load_sample_image("china.jpg"))
    photo.save(folder / "photo.jpg")
    for index, name in enumerate(FRAMES):
        photo.crop((100 * index, 100, 100 * index + 250, 250)).save(folder / name)
    write_clip(folder / "a.mp4", 47)
    write_clip(folder / "uneven.mp4", times=[*range(0, 1000, 50), 2000, 3100, 4000])
    return folder


@pytest.fixture(autouse=True)
def qwen(folder, monkeypatch):
    module = pytest.importorskip("qwen_vl_utils.vision_process")
    monkeypatch.setattr(module, "get_video_reader_backend", lambda: "decord")
    monkeypatch.chdir(folder)
    return module


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def video(source="a.mp4", **keys):
    return {"type": "video", "video": source, **keys}


def image(source="photo.jpg", **keys):
    return {"type": "image", "image": source, **keys}


def prompt_of(adapter, record, **options):
    """What a loader worker makes of a record, or of messages."""
    path = write_jsonl(Path("d.jsonl"), [record if isinstance(record, dict) else {"messages": record}])
    data = VideoDataModule(**{"qwen_vl_utils": True, **options})
    prompt = data._dataset(read_samples(path), Preparer(adapter, None))[0]
    if isinstance(prompt, MMRLError):
        raise prompt
    return prompt


def reference(model_name, messages):
    """As qwen-vl-utils' README has it for Qwen3-VL."""
    from qwen_vl_utils import process_vision_info

    if not find_spec("decord") and any(isinstance(part.get("video"), str) for part in messages[0]["content"]):
        pytest.skip("decord is not installed")
    processor = oracle_of(model_name).processor
    images, videos, kwargs = process_vision_info(
        messages,
        image_patch_size=processor.image_processor.patch_size,
        return_video_kwargs=True,
        return_video_metadata=True,
    )
    if videos:
        videos, kwargs["video_metadata"] = map(list, zip(*videos, strict=True))
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return dict(processor(text=text, images=images, videos=videos, do_resize=False, return_tensors="pt", **kwargs))


def assert_same(model_name, prompt, messages):
    """Token ids, which hold Qwen3-VL's timestamps, rotary positions, which hold Qwen2.5-VL's, grids and pixels."""
    expected = reference(model_name, messages)
    found = adapter_of(model_name).model_inputs(prompt, torch.zeros(0, dtype=torch.long))
    names = [name for name in expected if name.startswith("pixel_values") or name.endswith("grid_thw")]
    assert names
    for name in ["input_ids", *names]:
        torch.testing.assert_close(found[name], expected[name], atol=1e-5, rtol=0)  # one level of 255 is over 1e-2
    if prompt.media:
        assert torch.equal(prompt.positions, oracle_of(model_name).model.model.get_rope_index(**expected)[0][:, 0])


@current
@pytest.mark.parametrize("kind", QWENS)
@pytest.mark.parametrize(
    "parts",
    [
        [image()],
        [image(max_pixels=50_000), image("0.png", min_pixels=90_000), image(resized_height=100, resized_width=150)],
        [video()],
        [video(nframes=7, **SMALL), image("0.png"), video(fps=3, max_frames=10, resized_height=70, resized_width=99)],
        [video(video_start=1.25, video_end=3.9, fps=1, min_frames=6, min_pixels=1024, total_pixels=12_000)],
        [video("uneven.mp4", **SMALL)],
        [video(FRAMES)],
        [video(FRAMES, sample_fps=0.7, raw_fps=3, **SMALL)],
    ],
    ids=["image", "image keys", "video", "several", "a stretch", "variable rate", "frames", "frames with rates"],
)
def test_a_prompt_equals_that_of_process_vision_info(tiny, kind, parts):
    assert_same(tiny(kind), prompt_of(adapter_of(tiny(kind)), chat(*parts)), chat(*parts))


@current
@pytest.mark.parametrize("kind", QWENS[:2])
@pytest.mark.parametrize("name", ["clips/bikes.mp4", "clips/carphone_distorted.mp4", "geometry3k/11.png"])
def test_real_videos_and_diagrams_equal_those_of_process_vision_info(tiny, kind, name):
    source = f"file://{shared(f'samples/{name}')}"
    messages = chat(video(source, max_frames=6, **SMALL) if name.endswith("mp4") else image(source))
    assert_same(tiny(kind), prompt_of(adapter_of(tiny(kind)), messages), messages)


@current
@pytest.mark.parametrize("decoder", ["auto", "pyav"])
def test_the_runs_settings_stand_in_for_keys_that_a_record_leaves_out(tiny, decoder):
    adapter = load_adapter(tiny(), {"size": {"shortest_edge": 50_000, "longest_edge": 90_000}})
    given = chat(image(), image("0.png"), image(max_pixels=8000), video(), video(nframes=8, max_pixels=120_000))
    meant = chat(
        image(max_pixels=90_000),
        image("0.png", min_pixels=50_000),
        image(max_pixels=8000),
        video(fps=4, max_frames=6, min_pixels=5000, max_pixels=5000),
        video(nframes=8, max_pixels=120_000),
    )
    assert_same(tiny(), prompt_of(adapter, given, fps=4, max_frames=6, max_pixels=5000, decoder=decoder), meant)


def test_keys_are_read_without_a_type_from_a_column_and_under_a_template(tiny):
    records = [
        chat({"image": "photo.jpg", "max_pixels": 8000, "video": None}),
        {"problem": "<image>?", "images": [{"image": "photo.jpg", "max_pixels": 8000}]},
    ]
    for record in records:
        prompt = prompt_of(adapter_of(tiny()), record, prompt_template="{{ content }} Think.")
        assert prompt.media[0].pixels.shape[2:] == (56, 84)
        assert prompt.sample.images == [os.path.abspath("photo.jpg")]  # as rewards get them


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (image(max_pixel=9000), "unknown key 'max_pixel'. Did you mean max_pixels"),
        (image(max_pixels="many"), "max_pixels must be a number above 0"),
        (image(resized_width=56), "resized_width is given alone"),
        (image(min_pixels=9000, max_pixels=8000), "max_pixels of 8000 is below min_pixels, 9000"),
        (video(max_pixels=500), "below the pixels of one vision token, 784"),
        (video(resized_height=56, resized_width=56, total_pixels=9000), "total_pixels has no effect beside resized"),
        (video(nframes=4, max_frames=2), "max_frames, which has no effect beside nframes"),
        (video(sample_fps=2), "sample_fps, which has no effect on a file"),
        (video(FRAMES, nframes=2), "nframes, which has no effect on a list of frames"),
        (video(nframes=48), r"a\.mp4' is rejected by qwen-vl-utils \(nframes should in interval \[2, 47\]"),
        (video(video_start=9), "Invalid time range"),
        (video(total_pixels=-1), "total_pixels must be a number above 0"),
    ],
)
def test_a_key_that_cannot_be_honoured_names_its_record(tiny, part, message):
    with pytest.raises(RecordError, match=rf"^\S*d\.jsonl:1: .*{message}"):
        prompt_of(adapter_of(tiny()), chat(part))


def test_without_the_option_frames_and_sizes_stay_and_qwens_keys_warn(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "qwen_vl_utils", None)
    messages = chat(image(), video(resized_height=280, resized_width=280))
    with pytest.warns(UserWarning, match="--data.qwen_vl_utils true") as caught:
        photo, frames = prompt_of(adapter_of(tiny()), messages, qwen_vl_utils=False).media
    assert {str(each.message).split("'")[2] for each in caught} == {"resized_height", "resized_width"}
    assert (photo.pixels.shape[2:], frames.pixels.shape[2:]) == ((56, 112), (56, 84))
    assert np.round(frames.times, 3).tolist() == [0, 0.7, 1.3, 2, 2.6, 3.3, 3.9, 4.6]
    with pytest.raises(MMRLError, match="pip install qwen-vl-utils"):
        prompt_of(adapter_of(tiny()), messages)


def test_keys_in_a_part_that_does_not_hold_its_video_warn(tiny):
    with pytest.warns(UserWarning, match="nframes has no effect in a content part that does not hold its video"):
        prompt_of(adapter_of(tiny()), {"messages": chat({"type": "video", "nframes": 2}), "videos": ["a.mp4"]})


def test_another_family_is_an_error_of_the_config(tiny):
    with pytest.raises(ConfigError, match=r"for Qwen models.*--data\.qwen_vl_utils false"):
        prompt_of(adapter_of(tiny("smolvlm")), chat(image()))


def test_a_run_trains_on_qwens_frames_through_a_loader_worker(tiny, folder):
    path = write_jsonl(folder / "run.jsonl", [{"messages": chat(video(nframes=4, **SMALL), image(**SMALL))}])
    found = fit(make_module(GRPO, tiny()), data=VideoDataModule(path, batch_size=1, num_workers=1, qwen_vl_utils=True))
    frames, photo = found.rollouts[0].prompts[0].media
    assert (frames.times, photo.pixels.shape[2:]) == (pytest.approx([0, 1.5, 3.1, 4.6]), (84, 140))
    assert found.gradients[0].norm() > 0
