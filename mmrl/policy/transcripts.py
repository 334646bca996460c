"""A dataset's transcript of several turns, as the episode that the model would have had to sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from PIL.Image import Image

from mmrl.policy.conversation import Conversation
from mmrl.policy.responses import response_ids
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Message, Sample
from mmrl.utils.errors import RecordError


@dataclass
class Transcript:
    """The messages between a record's prompt and its last reply, with their media."""

    messages: list[Message]
    images: list[Image]
    clips: list[Clip]
    image_options: list[dict[str, Any]]

    def add_to(self, prompt: Prompt, conversation: Conversation) -> None:
        """Give the prompt its ``earlier_turns``."""
        runs = [list(run) for _, run in groupby(self.messages, lambda each: each["role"] == "assistant")]
        images, clips, options = list(self.images), list(self.clips), list(self.image_options)
        for turn, shown in zip(runs[::2], runs[1::2], strict=False):
            if _count(turn, "image") + _count(turn, "video"):
                raise RecordError(f"{prompt.sample.where}: an assistant turn holds media. Move them to the next turn.")
            text = "\n".join("".join(part["text"] for part in each["content"]) for each in turn)
            own = [
                [media.pop(0) for _ in range(_count(shown, kind))]
                for kind, media in (("image", images), ("video", clips), ("image", options))
            ]
            try:
                insert = conversation.observation(shown, own[0], own[1], prompt, own[2])  # type: ignore[arg-type]
            except RecordError as error:
                where = f"{prompt.sample.where}: "
                raise RecordError(where + str(error).removeprefix(where)) from error
            ids, end = response_ids(conversation.adapter, prompt, text), conversation.end_before(shown)
            if end and (token := conversation.adapter.tokenizer.convert_tokens_to_ids(end)) not in ids[-3:]:
                ids = torch.cat([ids, ids.new_tensor([token])])
            prompt.earlier_turns.append((ids, insert))
        length = len(prompt) + sum(len(ids) + len(each.context) for ids, each in prompt.earlier_turns)
        length += max(map(len, prompt.responses), default=0)
        if (limit := conversation.adapter.context_length) and length > limit:
            raise RecordError(
                f"{prompt.sample.where}: its transcript has {length} tokens, over the model's context of {limit}. "
                "Shorten it, or leave such records out with --data.on_bad_record skip."
            )


def split_transcript(
    sample: Sample, images: Sequence[Image], clips: Sequence[Clip], every_turn: bool
) -> tuple[Sample, list[Image], list[Clip], Transcript]:
    """The prompt ends before the first call since the last answer, or with ``every_turn`` before the first turn.

    The sides of a preference pair differ in their last turn alone, so all else is its prompt.
    """

    def begins(message: Message) -> bool:
        has_call = any("<tool_call>" in part.get("text", "") for part in message["content"])
        return message["role"] == "assistant" and (every_turn or has_call) and not sample.is_pair

    messages = sample.messages
    asked = next((number for number, each in enumerate(messages) if each["role"] == "user"), 0)
    replies = (number for number, each in enumerate(messages[:-1]) if each["role"] == "assistant")
    asked = max([asked, *(number for number in replies if not begins(messages[number]))])
    start = next((number for number in range(asked, len(messages) - 1) if begins(messages[number])), len(messages))
    own_images, own_clips = (_count(messages[:start], kind) for kind in ("image", "video"))
    later = [sample.image_options.get(index, {}) for index in range(own_images, len(images))]
    rest = Transcript(messages[start:], list(images[own_images:]), list(clips[own_clips:]), later)
    options = {index: each for index, each in sample.image_options.items() if index < own_images}
    if rest.messages:
        media = {"images": sample.images[:own_images], "videos": sample.videos[:own_clips]}
        sample = replace(sample, messages=messages[:start], image_options=options, **media)  # type: ignore[arg-type]
        return sample, list(images[:own_images]), list(clips[:own_clips]), rest
    return sample, list(images), list(clips), rest


def _count(messages: Sequence[Message], kind: str) -> int:
    return sum(part["type"] == kind for message in messages for part in message["content"])
