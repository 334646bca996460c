"""Turns samples into prompts. A DataModule runs this in its loader workers, ahead of the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from PIL.Image import Image

from mmrl.policy.adapters import Adapter
from mmrl.policy.conversation import Conversation
from mmrl.policy.responses import response_ids
from mmrl.policy.transcripts import split_transcript
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, Readers
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError


@dataclass
class Preparer:
    """Prepares a sample for one model, and rejects it if it is too long. A prompt is never truncated.

    Attributes:
        responses: Whether the sample's responses are tokenised too, and whether it must have one, or a pair.
        read_image: The DataModule's way to load an image, for media that the policy does not see.
        clip_reader: Likewise, its reader of videos.
        conversation: With tools or an environment, what lists the tools and writes observations.
    """

    adapter: Adapter
    max_prompt_tokens: int | None
    qwen_vl_utils: bool = False
    responses: Literal["unused", "any", "required", "pair"] = "unused"
    read_image: Callable[[Any], Image] | None = None
    clip_reader: Any = None
    conversation: Conversation | None = None

    def __call__(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = ()) -> Prompt:
        if self.conversation is None:
            return self._prompt(sample, images, clips)
        learns = self.responses != "unused" and bool(sample.responses)
        sample, images, clips, transcript = split_transcript(sample, images, clips, learns)
        prompt = self._prompt(self.conversation.with_tools(sample), images, clips)
        prompt.readers = Readers(self.read_image, self.clip_reader, self.qwen_vl_utils)
        if learns:
            transcript.add_to(prompt, self.conversation)
        return prompt

    def _prompt(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip]) -> Prompt:
        prompt = self.adapter.prepare(sample, images, clips, self.qwen_vl_utils)
        if self.max_prompt_tokens is not None and len(prompt) > self.max_prompt_tokens:
            smaller = "--data.num_frames or --data.max_pixels" if clips else "--model.processor_kwargs"
            raise RecordError(
                f"{sample.where}: the prompt has {len(prompt)} tokens ({int(prompt.vision_mask.sum())} of them for "
                f"media), over the limit of {self.max_prompt_tokens}. Raise --model.max_prompt_tokens, make the media "
                f"smaller with {smaller}, or leave such records out with --data.on_bad_record skip."
            )
        if self.responses == "required" and not sample.responses:
            raise RecordError(
                f"{sample.where}: it has no response to learn from. End its chat with an assistant turn, or name "
                "the column that holds one, as in --data.columns '{response: solution}'."
            )
        if self.responses == "pair" and not sample.is_pair:
            raise RecordError(
                f"{sample.where}: it is no preference pair. Give it one chosen and one rejected response to the same "
                "prompt and media, or name their columns, as in --data.columns '{response: good, rejected: bad}'."
            )
        if self.responses != "unused":
            prompt.responses = [response_ids(self.adapter, prompt, each.text) for each in sample.responses]
        return prompt
