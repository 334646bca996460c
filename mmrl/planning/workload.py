"""Dummy prompts and completions, as large as a run's settings allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmrl.policy.policy import Policy
from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.sample import Response, Sample
from mmrl.utils.errors import at_least_one, require

_WORDS = "Look at the picture and say what you see. First count the sides, then add them up: the answer is 12.\n"


@dataclass
class Workload:
    """What stands in for the data.

    Attributes:
        media_size: The width and height of each prompt's one image, or of its video's frames, before the processor
            resizes them. They shrink until the prompt is within its limit. None is text alone, which a text-only model
            always gets.
        text_tokens: A prompt's other tokens, the chat template's included.
        answer_tokens: The length of every completion. Default: the longest allowed.
    """

    media_size: tuple[int, int] | None = (1920, 1080)
    text_tokens: int = 128
    answer_tokens: int | None = None

    def __post_init__(self) -> None:
        at_least_one(text_tokens=self.text_tokens, answer_tokens=self.answer_tokens)

    def prompt(self, preparer: Preparer, clip_reader: Any = None) -> Prompt:
        """A prompt with an image, or with a video if there is a DataModule's reader of videos."""
        limit, scale, words = preparer.max_prompt_tokens, 1.0, self.text_tokens
        fitted = False
        while True:
            text = self.text(preparer.adapter.tokenizer, words)
            images, clips = self._media(scale, clip_reader) if preparer.adapter.reads_media else ([], [])
            marks = [{"type": "image"}] * len(images) + [{"type": "video"}] * len(clips)
            sample = Sample([{"role": "user", "content": [*marks, {"type": "text", "text": text}]}], images, clips)
            prompt = preparer.adapter.prepare(sample, images, clips, preparer.qwen_vl_utils)
            vision = int(prompt.vision_mask.sum())
            if not fitted:  # only now is it known what the template takes
                words, fitted = max(1, words + self.text_tokens - (len(prompt) - vision)), True
            elif limit is None or len(prompt) <= limit:
                return prompt
            else:
                room = limit - (len(prompt) - vision)
                require(
                    room > 0 and scale > 0.05,
                    f"The dummy prompt has {len(prompt)} tokens, {vision} of them for media, over the limit of "
                    f"{limit}. Lower --text_tokens, or raise --model.max_prompt_tokens.",
                )
                scale *= min(0.98, (room / vision) ** 0.5)

    def _media(self, scale: float, reader: Any) -> tuple[list[Image.Image], list[Clip]]:
        if self.media_size is None:
            return [], []
        width, height = (max(1, int(side * scale)) for side in self.media_size)
        if reader is None:
            return [Image.new("RGB", (width, height), "white")], []
        return [], [blank_clip(height, width, reader)]

    def text(self, tokenizer: Any, tokens: int) -> str:
        """Words of so many tokens."""
        return tokenizer.decode((_alphabet(tokenizer) * tokens)[:tokens])

    def answered(self, prompt: Prompt, tokenizer: Any, length: int, pair: bool) -> Prompt:
        """The prompt with a recorded response of so many tokens, or a pair of them."""
        scores, ids = [1.0, 0.0] if pair else [None], _alphabet(tokenizer) * (length + 1)
        rows = [[*ids[start : start + length - 1], tokenizer.eos_token_id] for start in range(len(scores))]
        responses = [Response(tokenizer.decode(row[:-1]), score) for row, score in zip(rows, scores, strict=True)]
        return replace(prompt, sample=replace(prompt.sample, responses=responses), responses=[*map(torch.tensor, rows)])

    def completions(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Rollouts:
        """A group of completions for each prompt, which differ and are all equally long."""
        tokenizer = policy.adapter.tokenizer
        alphabet = torch.tensor(_alphabet(tokenizer))
        shape = (len(prompts) * sampling.group_size, self.answer_tokens or sampling.max_new_tokens)
        ids = alphabet[torch.randint(len(alphabet), shape, generator=torch.Generator().manual_seed(0))]
        return Rollouts(
            prompts=list(prompts),
            group=torch.arange(len(prompts)).repeat_interleave(sampling.group_size),
            completion_ids=ids,
            completion_mask=torch.ones(shape, dtype=torch.bool),
            texts=tokenizer.batch_decode(ids.tolist()),
            sampling=sampling,
        ).to(policy.device)


def blank_clip(height: int, width: int, reader: Any) -> Clip:
    """As many frames as this reader takes of a long video."""
    count = reader.most_frames()
    shades = (255 - np.arange(count) % 255).astype(np.uint8)
    frames = np.broadcast_to(shades[:, None, None, None], (count, height, width, 3))
    return Clip(frames, [frame / (reader.fps or 1) for frame in range(count)], reader.max_pixels)


def unlike(prompt: Prompt, count: int) -> list[Prompt]:
    """Copies of a prompt that share its pixels, and which the policy takes for different images."""
    return [numbered(prompt, str(number), "") for number in range(count)]


def numbered(prompt: Prompt, number: str, view: str) -> Prompt:
    """One such copy."""

    def digests(frames: int) -> tuple[bytes, ...]:
        return tuple(f"{number}/{view}/{frame}".encode() for frame in range(frames))

    return replace(
        prompt,
        sample=replace(prompt.sample, id=number),
        media=[replace(each, digests=digests(len(each.digests))) for each in prompt.media],
        for_teachers={name: numbered(each, number, name) for name, each in prompt.for_teachers.items()},
    )


def _alphabet(tokenizer: Any) -> list[int]:
    return tokenizer.encode(_WORDS, add_special_tokens=False)
