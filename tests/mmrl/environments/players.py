"""Tiny models that call tools, a sampler that follows a script, and environments for both."""

import json
import shutil
import zlib
from itertools import accumulate
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl import GRPO, Rollouts
from mmrl.environments import Environment, Observation
from mmrl.samplers import Sampler
from tests.helpers import Checksum, clip, fit, picture, sample
from tests.mmrl.teachers.models import build, data


def call(name="crop_image", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save_caller(source, folder):
    """The same weights, with tokens that each write a whole call, and so many end tokens that turns are short."""
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    files = [folder / f"{name}.json" for name in ("tokenizer", "generation_config")]
    tokenizer, settings = (json.loads(file.read_bytes()) for file in files)
    vocabulary = tokenizer["model"]["vocab"]
    spare = [letter for letter in vocabulary if not letter.isascii() and letter not in "ĠĊ"]
    for number, letter in enumerate(spare[:70]):
        box = [7 * number, 0, 1000, 300 + 10 * number] if number % 8 else [number]
        text = call(bbox_2d=box) if number % 5 else call("sample_frames", start_time=0, end_time=1 + number)
        vocabulary[text.replace(" ", "Ġ")] = vocabulary.pop(letter)
    settings["eos_token_id"] += [vocabulary[letter] for letter in spare[70:]]
    for file, content in zip(files, (tokenizer, settings), strict=True):
        file.write_text(json.dumps(content))
    return str(folder)


class Slides(Environment):
    """Whatever is said, shows images of several shapes, text, or with ``clips`` a clip. It ends when it likes."""

    def __init__(self, clips=False, least=0):
        self.clips, self.least, self.turn = clips, least, 0

    def step(self, text):
        self.turn, number = self.turn + 1, zlib.crc32(text.encode())
        if self.turn > self.least and number % 3 == 0:
            return None
        medium = picture(number % 5, *[(84, 56), (56, 112)][self.turn % 2])
        shown = clip(number % 2) if self.clips and self.turn == 1 else medium
        return Observation("Go on." if self.turn == 3 else [shown, "Look."], reward=number % 2 / 4)


class Scripted(Sampler):
    """Each episode of a group says the texts of its script. A list of ids is said as it is."""

    def __init__(self, *scripts):
        self.scripts = scripts

    def __call__(self, policy, prompts, sampling, signals=()):
        tokenizer, rows = policy.adapter.tokenizer, []
        for prompt in prompts:
            for number in range(sampling.group_size):
                episode, done = prompt.stream or (number, 0)
                script = self.scripts[episode % len(self.scripts)]
                turns = [tokenizer.encode(x, add_special_tokens=False) if isinstance(x, str) else x for x in script]
                turns = [[*ids, tokenizer.eos_token_id] for ids in turns]
                rows.append(
                    torch.tensor(turns[[0, *accumulate(map(len, turns))].index(done)][: sampling.max_new_tokens])
                )
        return Rollouts(
            prompts=list(prompts),
            group=torch.arange(len(prompts)).repeat_interleave(sampling.group_size),
            completion_ids=pad_sequence(rows, batch_first=True),
            completion_mask=pad_sequence([torch.ones_like(row).bool() for row in rows], batch_first=True),
            sampling=sampling,
        )


def play(model, *scripts, samples=None, cls=GRPO, steps=1, **options):
    """Train on the scripts, and give what a Recorder saw."""
    defaults = {"group_size": max(2, len(scripts)), "max_new_tokens": 600, "rewards": [Checksum()]}
    module = build(model, cls, sampler=Scripted(*scripts), **defaults | options)
    return fit(module, steps, data(samples or [sample("What is this?", [picture(0, 84, 56)])]))


def shown(rollouts, row=0):
    """What came back in an episode, as text."""
    return [each["content"] for each in rollouts.episodes[row].messages if each["role"] != "assistant"]
