"""Turns samples into prompts. A DataModule runs this in its loader workers, ahead of the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from PIL.Image import Image

from mmrl.policy.adapters import Adapter
from mmrl.policy.responses import response_ids
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError


@dataclass
class Preparer:
    """Prepares a sample for one model, and rejects it if it is too long. A prompt is never truncated.

    Attributes:
        responses: Whether the sample's responses are tokenised too, and whether it must have one, or a pair.
        read_image: The DataModule's way to load an image, for media that the policy does not see.
        clip_reader: Likewise, its reader of videos.
    """

    adapter: Adapter
    max_prompt_tokens: int | None
    qwen_vl_utils: bool = False
    responses: Literal["unused", "any", "required", "pair"] = "unused"
    read_image: Callable[[Any], Image] | None = None
    clip_reader: Any = None

    def __call__(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = ()) -> Prompt:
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
