"""What several test files need."""

import csv
import json
import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import Callback, Trainer
from mmrl.datamodules import ImageDataModule
from packaging.version import Version
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mmrl import Rollouts, Sample
from mmrl.policy.loading import load_adapter, load_policy
from mmrl.policy.policy import PolicyOptions
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.rewards import Reward

ROOT = Path(__file__).parents[1]
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMALL_TILES = {"do_image_splitting": False, "size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.27")


def shared(name):
    """A file of other people's, which is kept beside the repository and not in it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def golden_cases(name):
    """Each case of a golden file as (params, inputs, outputs), with tensors for lists."""

    def tensors(values):
        return {key: None if value is None else torch.tensor(value) for key, value in values.items()}

    cases = json.loads(shared(f"golden/{name}.json").read_text())["cases"]
    assert cases
    return [(case["params"], tensors(case["inputs"]), tensors(case["outputs"])) for case in cases]


def doc_examples(page, language):
    """The code blocks of a page under docs/."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def doc_commands(page):
    """The words after ``mmrl`` of each such command in a page under docs/."""
    lines = "".join(doc_examples(page, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mmrl ")]


def assert_golden(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=1e-5, rtol=1e-4)


def picture(seed, width=64, height=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def clip(seed, frames=4, width=64, height=64, interval=0.5):
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)
    return Clip(pixels, [frame * interval for frame in range(frames)])


def sample(text, images=(), answer="1", videos=()):
    """A sample with its first medium ahead of the text, and any others after it. Clips come before images."""
    marks = [{"type": "video"}] * len(videos) + [{"type": "image"}] * len(images)
    content = [*marks[:1], {"type": "text", "text": text}, *marks[1:]]
    return Sample([{"role": "user", "content": content}], list(images), list(videos), answer=answer, id=text)


def video_samples():
    """A clip, text alone, an odd clip with an image, and an image alone."""
    return [
        sample("What happens?", videos=[clip(0)]),
        sample("No picture here, only a rather longer piece of text."),
        sample("Is this in it?", [picture(1, 56, 112)], videos=[clip(1, 3, 96, 64, interval=1.3)]),
        sample("What is this?", [picture(0, 84, 56)]),
    ]


def mixed_samples():
    """Prompts of unequal length: one image, none, two of other shapes, and the first image again."""
    return [
        sample("What is this?", [picture(0, 84, 56)]),
        sample("No picture here, only a rather longer piece of text."),
        sample("Compare.", [picture(1, 56, 112), picture(2)]),
        sample("Again?", [picture(0, 84, 56)]),
    ]


def make_policy(model_name, processor_kwargs=None, dtype=torch.float32, **options):
    return load_policy(model_name, load_adapter(model_name, processor_kwargs), PolicyOptions(**options), dtype)


def prepare(policy, samples):
    return [policy.adapter.prepare(each, each.images, each.videos) for each in samples]


def random_answers(prompts, lengths, seed=0, **fields):
    """Rollouts of random ids. ``lengths`` lists, for each prompt, those of its answers."""
    stream = torch.Generator().manual_seed(seed)
    answers = [torch.randint(30, 200, (length,), generator=stream) for group in lengths for length in group]
    return Rollouts(
        prompts=prompts,
        group=torch.tensor([index for index, group in enumerate(lengths) for _ in group]),
        completion_ids=pad_sequence(answers, batch_first=True),
        completion_mask=pad_sequence([torch.ones_like(ids, dtype=torch.bool) for ids in answers], batch_first=True),
        **fields,
    )


def bare_prompt(has_media=True, has_order=False):
    ids = torch.zeros(2, dtype=torch.long)
    media = [Medium.of(torch.arange(6, dtype=torch.uint8).view(2, 3, 1, 1), [0, 1])] * has_order
    return Prompt(sample("?"), "?", ids, torch.tensor([has_media, False]), torch.arange(2)[None], media)


def bare_rollouts(mask, **fields):
    """Rollouts for code that never runs a model. Unless told otherwise, all answer one prompt with an image."""
    mask = torch.as_tensor(mask).bool()
    fields = {"prompts": [bare_prompt()], "group": torch.zeros(len(mask), dtype=torch.long), **fields}
    return Rollouts(completion_ids=torch.zeros_like(mask, dtype=torch.long), completion_mask=mask, **fields)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())


class Checksum(Reward):
    """Looks random, so groups do not tie, yet is the same for the same answer."""

    def score(self, completion):
        return zlib.crc32(bytes(str(completion.ids), "ascii")) % 5 / 4


class Recorder(Callback):
    """Keeps each update's gradient, and each step's rollouts and metrics."""

    def __init__(self):
        self.gradients, self.rollouts, self.metrics = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if gradients := [p.grad for p in module.parameters() if p.grad is not None]:  # none in a critic's warm-up
            self.gradients.append(flat(gradients))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rollouts.append(outputs["rollouts"])
        self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def make_module(cls, model_name, **options):
    torch.manual_seed(0)
    defaults = {"rewards": [Checksum()], "group_size": 3, "max_new_tokens": 6, "learning_rate": 1e-3}
    return cls(model_name, **{**defaults, **options})


def make_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **options})


def fit(module, steps=1, data=None, ckpt_path=None, callbacks=(), **trainer_options):
    """Train on the mixed samples, all in each batch, and return what a Recorder saw."""
    recorder = Recorder()
    data = data or ImageDataModule(mixed_samples(), batch_size=4, shuffle=False, num_workers=0)
    trainer = make_trainer(max_steps=steps, callbacks=[recorder, *callbacks], **trainer_options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return recorder


def fit_on_video(module, steps=1, **options):
    """Train on the video samples, all in each batch."""
    return fit(module, steps, DataLoader(video_samples(), batch_size=4, collate_fn=list), **options)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
