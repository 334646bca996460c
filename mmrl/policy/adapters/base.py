"""Prepares prompts for any model, through its processor alone."""

import math
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from PIL.Image import Image, fromarray, new
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.adapters.limits import check_image_options, limited_clip, limited_image
from mmrl.policy.adapters.qwen_resize import QwenResizer
from mmrl.policy.adapters.timing import video_metadata
from mmrl.policy.paths.packing import completion_positions
from mmrl.policy.vocabulary import control_tokens
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, ProcessorCall, Prompt
from mmrl.records.sample import Message, Sample
from mmrl.records.thumbnails import Preview, size_of
from mmrl.utils.errors import RecordError, brief, require
from mmrl.utils.internal_errors import as_internal_error, raise_if_internal

# How templates and processors reject a chat or a shape. Any other error is a mismatch between mmrl and transformers.
_INPUT_ERRORS = (ArithmeticError, RuntimeError, TemplateError, ValueError)
_THINK_BLOCK = re.compile(r"<think>\s*(?:</think>\s*)?\Z")


class Adapter:
    """Knows a model's inputs. It holds no weights, so loader workers can use it.

    Args:
        processor: The model's processor, or for a text-only model its tokenizer.
        config: The model's config.
        processor_kwargs: The settings that the user gave the processor.

    Attributes:
        reads_media: False for a text-only model.
        writes_times: Whether the processor writes each frame's time into the text.
        cell: The processor rounds an image's sides to a multiple of this.
        chat_template_kwargs: Further variables for the chat template.
    """

    reads_media = True
    writes_times = False

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        self.processor = processor
        self.processor_kwargs = processor_kwargs
        self.tokenizer = processor.tokenizer if self.reads_media else processor
        self.config = config
        self.chat_template_kwargs: Mapping[str, Any] = {}
        self.control_tokens = list(control_tokens(self.tokenizer, config).values())
        self.placeholder_ids = _placeholders(config) or _placeholders(processor) if self.reads_media else []
        sides = [getattr(getattr(processor, "image_processor", None), f"{of}_size", None) for of in ("patch", "merge")]
        self.cell = math.prod(side for side in sides if isinstance(side, int)) if sides[1] else 1

    @property
    def knows_model(self) -> bool:
        """Whether the model's parts may be called one by one, in the place of its own forward."""
        return False

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model was made for."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def prepare(
        self,
        sample: Sample,
        images: Sequence[Image],
        clips: Sequence[Clip] = (),
        qwen_vl_utils: bool = False,
        text: str | None = None,
    ) -> Prompt:
        """Apply the chat template, unless given its text. Resize the media, by the processor or by qwen-vl-utils."""
        resizer = QwenResizer(self.processor, self.processor_kwargs) if qwen_vl_utils else None
        media = self._in_order(sample, images, clips)
        if not (self.writes_times or text) and any(clip.time_note for clip in clips):
            sample = with_time_notes(sample, clips)
        try:
            self._check(sample, clips, resizer)
        except RecordError as error:
            raise RecordError(f"{sample.where}: {error}") from None
        try:
            prompt = self._process(sample, images, clips, resizer, text)
        except Exception as error:
            task = "Preparing a prompt with the model's processor and --model.processor_kwargs"
            if not isinstance(error, _INPUT_ERRORS):
                raise as_internal_error(task, error) from None
            kinds = {"video" if isinstance(item, Clip) else "image" for item in media} or {"text"}
            raise_if_internal(task, error, lambda: [self._process(*_ordinary(kind), resizer) for kind in kinds])
            sizes = ", ".join("{} x {}".format(*size_of(item)) for item in media) or "none"
            raise RecordError(
                f"{sample.where}: the model's processor refused this record ({brief(error)}). "
                f"Check its messages and its image sizes ({sizes})."
            ) from error
        prompt.previews = [Preview.of(item) for item in media]
        return prompt

    def _process(
        self,
        sample: Sample,
        images: Sequence[Image],
        clips: Sequence[Clip],
        resizer: QwenResizer | None,
        text: str | None = None,
    ) -> Prompt:
        if resizer:
            images = [resizer.image(image, sample.image_options.get(index, {})) for index, image in enumerate(images)]
            clips = [resizer.video(clip) for clip in clips]
        else:
            images = list(images)
            for index, options in sample.image_options.items():
                images[index] = limited_image(images[index], options, self.cell)
        text = text or self.render_prompt(sample)
        return self._expand(sample, text, self._in_order(sample, images, clips), do_resize=resizer is None)

    def render_prompt(self, sample: Sample) -> str:
        """Its chat, with the model's turn opened."""
        *earlier, last = sample.messages
        if last.get("prefix"):  # it goes round the template, which may trim it or rewrite its reasoning
            return self._with_prefix(self.render(earlier, sample.tools, add_generation_prompt=True), last)
        begun = last["role"] == "assistant"
        return self.render(sample.messages, sample.tools, add_generation_prompt=not begun, continue_final_message=begun)

    def _with_prefix(self, opened: str, message: Message) -> str:
        """A ``<think>`` that starts the prefix takes the place of the template's own."""
        prefix = message["content"][0]["text"]
        if prefix.lstrip().startswith("<think>"):
            opened = _THINK_BLOCK.sub("", opened)
        return opened + ("" if opened[-1:].isspace() or prefix[0].isspace() else self._gap_before_reply) + prefix

    @cached_property
    def _gap_before_reply(self) -> str:
        """What only a finished turn has ahead of its text, such as the space after SmolVLM's ``Assistant:``."""
        turns = (("user", "?"), ("assistant", "mmrl7mark"))
        chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        gap = (
            self.render(chat).partition("mmrl7mark")[0].removeprefix(self.render(chat[:1], add_generation_prompt=True))
        )
        return gap if gap.isspace() else ""

    def render(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = (), **options: Any) -> str:
        """The chat as the model's template writes it."""
        options |= {"tools": list(tools)} if tools else {}
        return self.processor.apply_chat_template(
            self._as_template_takes(messages), tokenize=False, **{**self.chat_template_kwargs, **options}
        )

    def _as_template_takes(self, messages: Sequence[Message]) -> list[Message]:
        def escaped(part: dict[str, Any]) -> dict[str, Any]:
            return {**part, "text": self._escaped(part["text"])} if part["type"] == "text" else part

        return [{**message, "content": [*map(escaped, message["content"])]} for message in messages]

    def _escaped(self, text: str) -> str:
        """A zero-width space keeps a literal HTML tag from being taken for a medium."""
        marks = [*self.control_tokens, *(getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video"))]
        for tag in ("<image>", "<video>"):
            if tag in marks:
                text = text.replace(tag, f"<\u200b{tag[1:]}")
        return text

    def _in_order(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip]) -> list[Image | Clip]:
        kinds = [part["type"] for message in sample.messages for part in message["content"]]
        queues: dict[str, list[Image | Clip]] = {"image": list(images), "video": list(clips)}
        for kind, queue in queues.items():
            if kinds.count(kind) != len(queue):
                raise RecordError(
                    f"{sample.where}: the messages have {kinds.count(kind)} {kind} part(s), but there are "
                    f"{len(queue)} {kind}(s). Give one part for each {kind}."
                )
        return [queues[kind].pop(0) for kind in kinds if kind in queues]

    def _max_pixels_error(self, max_pixels: int) -> str | None:
        """Why frames cannot be kept to this many pixels, and what to do instead."""
        return None if self.cell**2 <= max_pixels else f"one vision token takes {self.cell**2} pixels. Raise it"

    def _check(self, sample: Sample, clips: Sequence[Clip], resizer: QwenResizer | None) -> None:
        parts = [part for message in sample.messages for part in message["content"]]
        if not self.reads_media and any(part["type"] in ("image", "video") for part in parts):
            raise RecordError(
                f"it has {'a video' if clips else 'an image'}, and {self.config.model_type} models read text alone. "
                "Use a vision-language model, or take the media out."
            )
        if clips and getattr(self.processor, "video_processor", None) is None:
            raise RecordError(
                f"it has a video, which {self.config.model_type} models do not read. "
                "Use a video model, or list the frames as images."
            )
        for clip in clips:
            if resizer:
                resizer.check(clip.part_options)
            elif clip.max_pixels and (error := self._max_pixels_error(clip.max_pixels)):
                raise RecordError(f"max_pixels of {clip.max_pixels} cannot be kept to: {error}.")
        for options in sample.image_options.values():
            (resizer.check_image if resizer else check_image_options)(options)
        text = "".join(self._escaped(part["text"]) if part["type"] == "text" else "\n" for part in parts)
        for token in self.control_tokens:
            if token in text:
                raise RecordError(
                    f"the text holds {token}, which this model keeps for media. "
                    "Take it out, and mark the place of an image with <image>."
                )

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        media = [limited_clip(item, self.cell) if isinstance(item, Clip) and do_resize else item for item in media]
        options = self._text_options(text) | ({} if do_resize else {"do_resize": False})
        if clips := [item for item in media if isinstance(item, Clip)]:
            options |= self._video_options([clip.metadata or video_metadata(clip.times, len(clip)) for clip in clips])
        kept = [_medium(item) for item in media]
        ids, output = self._call_processor(text, kept, options)
        vision_mask = self._vision_mask(ids)
        call = ProcessorCall(options, [medium.digests for medium in kept], vision_mask)
        positions = torch.arange(len(ids))[None]
        return Prompt(sample, text, ids, vision_mask, positions, _zoomed(kept, output), output, processor_call=call)

    def _call_processor(
        self, text: str, media: Sequence[Medium], options: dict[str, Any]
    ) -> tuple[Int[Tensor, "token"], dict[str, Any]]:
        frames = [(medium.pixels.permute(0, 2, 3, 1).numpy(), medium.times) for medium in media]
        images = [fromarray(pixels[0]) for pixels, times in frames if not times]
        videos = [pixels for pixels, times in frames if times]
        options = deepcopy(options) | ({"videos": videos} if videos else {})  # processors write into the metadata
        output = dict(self.processor(text=[text], images=[images] if images else None, **options))
        output.pop("video_metadata", None)
        return output.pop("input_ids")[0], output

    def _refresh(self, prompt: Prompt) -> None:
        """If a view has altered the prompt's media, give it the processor's output for them as they are now."""
        call, digests = prompt.processor_call, [medium.digests for medium in prompt.media]
        if call is None or digests == call.digests:
            return
        if not prompt.media:
            prompt.processor_output, prompt.processor_call = {}, None
            return
        ids, output = self._call_processor(prompt.text, prompt.media, call.options)
        call = ProcessorCall(call.options, digests, self._vision_mask(ids))
        require(
            bool(call.vision_mask.sum() == prompt.vision_mask.sum()),
            f"{prompt.sample.where}: a view changed the number of vision tokens. Keep each medium's shape.",
        )
        prompt.processor_output, prompt.processor_call = output, call

    def _video_options(self, metadata: list[dict[str, Any]]) -> dict[str, Any]:
        options = {"video_metadata": metadata, "do_sample_frames": False}
        # Left unset, Qwen's video processors warn even where they do not resize. --data.qwen_vl_utils applies the cap.
        if getattr(self.processor.video_processor, "cap_pixels_per_frame", False) is None:
            options["cap_pixels_per_frame"] = False
        return options

    def _text_options(self, text: str) -> dict[str, Any]:
        # As in transformers: a template that writes the BOS token itself must not get a second one.
        start = self.tokenizer.bos_token
        return {"add_special_tokens": not (start and text.startswith(start)), "return_tensors": "pt"}

    def _vision_mask(self, ids: Int[Tensor, "token"]) -> Bool[Tensor, "token"]:
        return torch.isin(ids, torch.tensor(self.placeholder_ids, dtype=torch.long))

    def model_inputs(self, prompt: Prompt, completion: Int[Tensor, "token"]) -> dict[str, Any]:
        """The arguments of the model's own forward, for a prompt and one completion."""
        self._refresh(prompt)
        ids = torch.cat([prompt.ids, completion])[None]
        inputs = {**prompt.processor_output, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs |= _per_token(prompt, len(completion))
        if prompt.next_position != len(prompt):  # the model numbers the tokens itself, unless some were left out
            inputs["position_ids"] = torch.cat([prompt.positions, completion_positions(prompt, len(completion))], dim=1)
        return inputs

    def step_inputs(self, prompt: Prompt, tokens: Int[Tensor, "batch"], fed: int) -> dict[str, Any]:
        """The arguments for one step of decoding, after ``fed`` earlier steps."""
        inputs = {"input_ids": tokens[:, None]}
        if prompt.next_position != len(prompt):
            inputs["position_ids"] = torch.full((len(tokens), 1), prompt.next_position + fed)
        if (mask := _per_token(prompt, fed + 1).get("cross_attention_mask")) is not None:
            inputs["cross_attention_mask"] = mask.expand(len(tokens), *mask.shape[1:])
        return inputs


def _placeholders(owner: Any) -> list[int]:
    ids = (getattr(owner, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [index for index in ids if index is not None]


def with_time_notes(sample: Sample, clips: Sequence[Clip]) -> Sample:
    """The sample with a line ahead of each cut clip that says which part of its video it shows."""
    notes, messages = iter(clip.time_note for clip in clips), []
    for message in sample.messages:
        content = []
        for part in message["content"]:
            if part["type"] == "video" and (note := next(notes)):
                content.append({"type": "text", "text": note})
            content.append(part)
        messages.append({**message, "content": content})
    return replace(sample, messages=messages)


def _medium(item: Image | Clip) -> Medium:
    frames, times = (item.frames, item.times) if isinstance(item, Clip) else (np.asarray(item.convert("RGB"))[None], ())
    return Medium.of(torch.tensor(frames).permute(0, 3, 1, 2), times)


def _zoomed(media: list[Medium], output: Mapping[str, Any]) -> list[Medium]:
    """Estimates how far the processor shrank the media, from how many values it returned for them."""
    seen = sum(value.numel() for name, value in output.items() if "pixel_values" in name and isinstance(value, Tensor))
    given = sum(medium.pixels.numel() for medium in media)
    return [replace(medium, zoom=(given / seen) ** 0.5) for medium in media] if seen else media


def _per_token(prompt: Prompt, more: int) -> dict[str, Tensor]:
    """The processor's values for each token, for the prompt as it is now and ``more`` tokens of text after it.

    Text may have been cut from it. So a text token takes the value of the first after the same vision token.
    """
    if prompt.processor_call is None:
        return {}
    before, now = prompt.processor_call.vision_mask, pad(prompt.vision_mask, (0, more))
    vision_places = pad(before.nonzero()[:, 0], (1, 0), value=-1)
    places = (vision_places[now.cumsum(0)] + ~now).clamp(max=len(before) - 1)
    names = [name for name in prompt.processor_output if name.endswith(("token_type_ids", "cross_attention_mask"))]
    return {name: prompt.processor_output[name][:, places] for name in names}


def _ordinary(kind: str) -> tuple[Sample, list[Image], list[Clip]]:
    """A question about an image, a video or text alone, which no processor should reject."""
    images = [new("RGB", (224, 224))] * (kind == "image")
    clips = [Clip(np.zeros((4, 224, 224, 3), np.uint8), [0, 1, 2, 3])] * (kind == "video")
    content = [{"type": kind}] * (kind != "text") + [{"type": "text", "text": "What is this?"}]
    return Sample([{"role": "user", "content": content}]), images, clips
