"""Turns samples into prompts. A DataModule runs this in its loader workers, ahead of the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from PIL.Image import Image

from mmrl.policy.adapters import Adapter
from mmrl.policy.conversation import Conversation, text_part
from mmrl.policy.responses import response_ids
from mmrl.policy.transcripts import split_transcript
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, Readers
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError, require


@dataclass
class Preparer:
    """Prepares a sample for one model, and rejects it if it is too long. A prompt is never truncated.

    Attributes:
        responses: Whether the sample's responses are tokenised too, and whether it must have one, or a pair.
        read_image: The DataModule's way to load an image, for media that the policy does not see.
        clip_reader: Likewise, its reader of videos.
        conversation: With tools or an environment, what lists the tools and writes observations.
        reply_prefix: The text that starts every reply. The sample gains it as a last message, marked ``prefix``.
    """

    adapter: Adapter
    max_prompt_tokens: int | None
    qwen_vl_utils: bool = False
    responses: Literal["unused", "any", "required", "pair"] = "unused"
    read_image: Callable[[Any], Image] | None = None
    clip_reader: Any = None
    conversation: Conversation | None = None
    reply_prefix: str | None = None

    def __post_init__(self) -> None:
        if self.reply_prefix:
            for token in filter(None, [*self.adapter.control_tokens, self.adapter.tokenizer.eos_token]):
                require(
                    token not in self.reply_prefix,
                    f"reply_prefix holds {token}, which cannot stand within a reply. Take it out.",
                )

    def __call__(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = ()) -> Prompt:
        if self.conversation is None:
            return self._prompt(self._with_prefix(sample), images, clips)
        learns = self.responses != "unused" and bool(sample.responses)
        sample, images, clips, transcript = split_transcript(sample, images, clips, learns)
        prompt = self._prompt(self.conversation.with_tools(sample), images, clips)
        prompt.readers = Readers(self.read_image, self.clip_reader, self.qwen_vl_utils)
        if learns:
            transcript.add_to(prompt, self.conversation)
        return prompt

    def _with_prefix(self, sample: Sample) -> Sample:
        if not self.reply_prefix:
            return sample
        if sample.messages[-1]["role"] == "assistant":
            raise RecordError(
                f"{sample.where}: it begins the reply itself, and so does --model.reply_prefix. "
                "Take that option out, or set --data.continue_final_message false."
            )
        begun = {"role": "assistant", "content": [text_part(self.reply_prefix)], "prefix": True}
        return replace(sample, messages=[*sample.messages, begun])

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
            replies = [self._from_prefix(prompt, each.text) for each in sample.responses]
            prompt.responses = [response_ids(self.adapter, prompt, reply) for reply in replies]
        return prompt

    def _from_prefix(self, prompt: Prompt, reply: str) -> str:
        """The reply from the prefix on. Ahead of that it may have white space, or the template's own ``<think>``."""
        if not (prefix := self.reply_prefix):
            return reply
        ahead, found, rest = reply.partition(prefix.lstrip() or prefix)
        if not (found and rest.strip() and prompt.text.removesuffix(prefix).rstrip().endswith(ahead.strip())):
            raise RecordError(
                f"{prompt.sample.where}: its response {reply[:40]!r} does not go on from --model.reply_prefix "
                f"{prefix!r}. Start it with that text, or take the option out."
            )
        return prefix + rest
