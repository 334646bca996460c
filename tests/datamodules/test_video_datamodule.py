import shutil

import numpy as np
import pytest
import torch
from mmrl.datamodules import VideoDataModule
from PIL import Image

from mmrl import GRPO
from mmrl.utils.errors import ConfigError, RecordError
from tests.datamodules.clips import numbered, write_clip
from tests.helpers import fit, fit_on_video, make_module, picture, read_jsonl, video_samples, write_jsonl


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A video, part of it beside an image, a list of frames, a video of one frame, and text."""
    tmp_path = tmp_path_factory.mktemp("mixed")
    write_clip(tmp_path / "a.mp4")
    write_clip(tmp_path / "one.mp4", 1)
    picture(0).save(tmp_path / "a.png")
    for number in range(3):
        Image.fromarray(numbered(number)).save(tmp_path / f"{number}.png")
    records = [
        {"problem": "Whole?", "video": "a.mp4"},
        {"problem": "<image>Part?<video>", "video": "a.mp4", "video_start": 1, "video_end": 1.6, "image": "a.png"},
        {"problem": "Frames?", "videos": [["0.png", "1.png", "2.png"]]},
        {"problem": "One?", "video": "one.mp4"},
        {"problem": "Text?"},
    ]
    return write_jsonl(tmp_path / "d.jsonl", records)


def prompts_of(model, source, **options):
    data = VideoDataModule(source, **{"batch_size": 5, "shuffle": False, "num_workers": 0, "frame_rate": 4, **options})
    module = make_module(GRPO, model, group_size=2, max_new_tokens=2, kl_coef=0.0)
    return fit(module, data=data).rollouts[0].prompts


def test_videos_images_and_text_share_a_batch_and_the_model_gets_true_times(family, mixed):
    prompts = prompts_of(family, mixed, num_frames=4)
    times = [[np.round(medium.times, 3).tolist() for medium in prompt.media] for prompt in prompts]
    assert times == [[[0, 1, 1.9, 2.9]], [[], [1, 1.2, 1.4, 1.6]], [[0, 0.25, 0.5]], [[0]], []]


def test_workers_decode_with_processes_of_their_own(tiny, mixed):
    here = prompts_of(tiny(), mixed, fps=1)  # which leaves a decoder for the workers to inherit, and not to use
    for prompts in (prompts_of(tiny(), mixed, fps=1, num_workers=2), prompts_of(tiny(), mixed, fps=1)):
        assert [prompt.seed for prompt in prompts] == [prompt.seed for prompt in here]
    assert here[0].media[0].times == (0, 1, 2)
    assert here[0].sample.videos == [str(mixed.with_name("a.mp4"))]


def test_the_budgets_take_effect(tiny, mixed):
    whole, small = (
        prompts_of(tiny(), mixed, fps=5, **o)[0].media[0] for o in ({}, {"max_frames": 2, "max_pixels": 1600})
    )
    assert (len(whole.times), len(small.times)) == (15, 2)
    assert small.pixels[0, 0].numel() <= 1600 < whole.pixels[0, 0].numel()


def test_ready_clips_pass_through(tiny):
    data = VideoDataModule(video_samples(), batch_size=4, shuffle=False, num_workers=0, num_frames=1)
    found = fit(make_module(GRPO, tiny()), data=data)
    assert torch.equal(found.gradients[0], fit_on_video(make_module(GRPO, tiny())).gradients[0])


def test_a_bad_video_names_its_record_or_is_skipped(tiny, mixed, tmp_path):
    mixed = shutil.copytree(mixed.parent, tmp_path / "copy") / mixed.name
    mixed.with_name("one.mp4").write_bytes(b"no video")
    with pytest.raises(RecordError, match=r"^\S*d\.jsonl:4: the video .*one\.mp4' cannot be read"):
        prompts_of(tiny(), mixed)
    with pytest.warns(UserWarning, match=r"Skipped .*d\.jsonl:4"):
        assert [prompt.sample.id for prompt in prompts_of(tiny(), mixed, on_bad_record="skip")] == list("1235")


@pytest.mark.parametrize(
    "options", [{"num_frames": 4, "fps": 1}, {"num_frames": 0}, {"decode_timeout": 0}, {"frame_rate": float("nan")}]
)
def test_options_that_cannot_work_are_rejected(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        VideoDataModule(**options)


def test_on_the_command_line(project, mmrl):
    words = ["--data", "VideoDataModule", "--data.train", "builtin:digit-order@val", "--data.num_frames", 3]
    status, printed = mmrl("fit", "--config", "run.yaml", *words, "--trainer.max_steps", 1)
    assert status == 0, printed
    assert "order-val-" in str(read_jsonl(next(project.glob("runs/*/completions.jsonl"))))
