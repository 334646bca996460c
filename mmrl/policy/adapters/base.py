"""Prepares prompts for any model, through its processor alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from PIL.Image import Image, new
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.adapters.qwen_resize import QwenResizer
from mmrl.policy.adapters.timing import video_metadata
from mmrl.policy.vocabulary import control_tokens
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Message, Sample
from mmrl.records.thumbnails import Preview, size_of
from mmrl.utils.errors import RecordError, brief
from mmrl.utils.internal_errors import as_internal_error, raise_if_internal

# How templates and processors reject a chat or a shape. Any other error is a mismatch between mmrl and transformers.
_INPUT_ERRORS = (ArithmeticError, RuntimeError, TemplateError, ValueError)


class Adapter:
    """Knows a model's inputs. It holds no weights, so loader workers can use it.

    Args:
        processor: The model's processor.
        config: The model's config.
        processor_kwargs: The settings that the user gave the processor.
    """

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        self.processor = processor
        self.processor_kwargs = processor_kwargs
        self.tokenizer = processor.tokenizer
        self.config = config
        self.control_tokens = list(control_tokens(self.tokenizer, config).values())
        placeholders = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
        self.placeholder_ids = [index for index in placeholders if index is not None]

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model was made for."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def prepare(
        self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = (), qwen_vl_utils: bool = False
    ) -> Prompt:
        """Apply the chat template, resize the media, by the processor or by qwen-vl-utils, and tokenise."""
        resizer = QwenResizer(self.processor, self.processor_kwargs) if qwen_vl_utils else None
        media = self._in_order(sample, images, clips)
        try:
            self._check(sample, clips, resizer)
        except RecordError as error:
            raise RecordError(f"{sample.where}: {error}") from None
        try:
            prompt = self._process(sample, images, clips, resizer)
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
        self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip], resizer: QwenResizer | None
    ) -> Prompt:
        if resizer:
            images = [resizer.image(image, sample.image_options.get(index, {})) for index, image in enumerate(images)]
            clips = [resizer.video(clip) for clip in clips]
        text = self.render(sample.messages, add_generation_prompt=True)
        return self._expand(sample, text, self._in_order(sample, images, clips), do_resize=resizer is None)

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """The chat as the model's template writes it."""
        return self.processor.apply_chat_template(messages, tokenize=False, **options)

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
        return "mmrl has no adapter for this model. Set the size of frames in --model.processor_kwargs"

    def _check(self, sample: Sample, clips: Sequence[Clip], resizer: QwenResizer | None) -> None:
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
        if resizer:
            for options in sample.image_options.values():
                resizer.check_image(options)
        parts = [part for message in sample.messages for part in message["content"]]
        text = "".join(part["text"] if part["type"] == "text" else "\n" for part in parts)
        for token in self.control_tokens:
            if token in text:
                raise RecordError(
                    f"the text holds {token}, which this model keeps for media. "
                    "Take it out, and mark the place of an image with <image>."
                )

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        images = [item for item in media if isinstance(item, Image)]
        options = self._text_options(text) | ({} if do_resize else {"do_resize": False})
        if clips := [item for item in media if isinstance(item, Clip)]:
            metadata = [clip.metadata or video_metadata(clip.times, len(clip)) for clip in clips]
            options |= {"videos": [clip.frames for clip in clips], **self._video_options(metadata)}
        output = dict(self.processor(text=[text], images=[images] if images else None, **options))
        output.pop("video_metadata", None)
        ids = output.pop("input_ids")[0]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None], processor_output=output)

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
        ids = torch.cat([prompt.ids, completion])[None]
        inputs = {**prompt.processor_output, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name, value in prompt.processor_output.items():
            if name.endswith("token_type_ids"):
                inputs[name] = pad(value, (0, len(completion)))
        return inputs

    def step_inputs(self, prompt: Prompt, tokens: Int[Tensor, "batch"], fed: int) -> dict[str, Any]:
        """The arguments for one step of decoding, after ``fed`` earlier steps."""
        return {"input_ids": tokens[:, None]}


def _ordinary(kind: str) -> tuple[Sample, list[Image], list[Clip]]:
    """A question about an image, a video or text alone, which no processor should reject."""
    images = [new("RGB", (224, 224))] * (kind == "image")
    clips = [Clip(np.zeros((4, 224, 224, 3), np.uint8), [0, 1, 2, 3])] * (kind == "video")
    content = [{"type": kind}] * (kind != "text") + [{"type": "text", "text": "What is this?"}]
    return Sample([{"role": "user", "content": content}]), images, clips
