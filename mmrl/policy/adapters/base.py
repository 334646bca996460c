"""Prepares prompts for any model, through its processor alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from PIL.Image import Image, new
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.adapters.timing import video_metadata
from mmrl.policy.vocabulary import control_tokens
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.records.thumbnails import Preview, size_of
from mmrl.utils.blame import as_internal_error, raise_if_internal
from mmrl.utils.errors import RecordError, brief

# How templates and processors refuse a chat or a shape. Any other error is a mismatch between mmrl and transformers.
_REFUSALS = (ArithmeticError, RuntimeError, TemplateError, ValueError)


class Adapter:
    """Knows a model's inputs. It holds no weights, so loader workers can use it.

    Args:
        processor: The model's processor.
        config: The model's config.
    """

    def __init__(self, processor: Any, config: Any) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.config = config
        self.control_tokens = list(control_tokens(self.tokenizer, config).values())
        placeholders = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
        self.placeholder_ids = [index for index in placeholders if index is not None]

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model was made for."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def prepare(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = ()) -> Prompt:
        """Write the chat out, resize the media and tokenise."""
        media = self._in_order(sample, images, clips)
        self._check(sample, clips)
        try:
            prompt = self._process(sample, media)
        except Exception as error:
            task = "Preparing a prompt with the model's processor and --model.processor_kwargs"
            if not isinstance(error, _REFUSALS):
                raise as_internal_error(task, error) from None
            kinds = {"video" if isinstance(item, Clip) else "image" for item in media} or {"text"}
            raise_if_internal(task, error, lambda: [self._process(*_ordinary(kind)) for kind in kinds])
            sizes = ", ".join("{} x {}".format(*size_of(item)) for item in media) or "none"
            raise RecordError(
                f"{sample.where}: the model's processor refused this record ({brief(error)}). "
                f"Check its messages and its image sizes ({sizes})."
            ) from error
        prompt.previews = [Preview.of(item) for item in media]
        return prompt

    def _process(self, sample: Sample, media: Sequence[Image | Clip]) -> Prompt:
        text = self.processor.apply_chat_template(sample.messages, add_generation_prompt=True, tokenize=False)
        return self._expand(sample, text, media)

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

    def _frame_budget_fault(self, max_pixels: int) -> str | None:
        """Why frames cannot be kept to this many pixels, and what to do instead."""
        return "mmrl has no adapter for this model. Set the size of frames in --model.processor_kwargs"

    def _check(self, sample: Sample, clips: Sequence[Clip]) -> None:
        if clips and getattr(self.processor, "video_processor", None) is None:
            raise RecordError(
                f"{sample.where}: it has a video, which {self.config.model_type} models do not read. "
                "Use a video model, or list the frames as images."
            )
        for budget in {clip.max_pixels for clip in clips if clip.max_pixels}:
            if fault := self._frame_budget_fault(budget):
                raise RecordError(f"{sample.where}: max_pixels of {budget} cannot be kept to: {fault}.")
        parts = [part for message in sample.messages for part in message["content"]]
        text = "".join(part["text"] if part["type"] == "text" else "\n" for part in parts)
        for token in self.control_tokens:
            if token in text:
                raise RecordError(
                    f"{sample.where}: the text holds {token}, which this model keeps for media. "
                    "Take it out, and mark the place of an image with <image>."
                )

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip]) -> Prompt:
        images = [item for item in media if isinstance(item, Image)]
        options = self._text_options(text)
        if clips := [item for item in media if isinstance(item, Clip)]:
            timing = [video_metadata(clip.times, len(clip)) for clip in clips]
            options |= {"videos": [clip.frames for clip in clips], "video_metadata": timing, "do_sample_frames": False}
        output = dict(self.processor(text=[text], images=[images] if images else None, **options))
        output.pop("video_metadata", None)
        ids = output.pop("input_ids")[0]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None], processor_output=output)

    def _text_options(self, text: str) -> dict[str, Any]:
        # As in transformers: a template that writes the start token itself must not get a second one.
        start = self.tokenizer.bos_token
        return {"add_special_tokens": not (start and text.startswith(start)), "return_tensors": "pt"}

    def _vision_mask(self, ids: Int[Tensor, "token"]) -> Bool[Tensor, "token"]:
        return torch.isin(ids, torch.tensor(self.placeholder_ids, dtype=torch.long))

    def model_inputs(self, prompt: Prompt, answer: Int[Tensor, "token"]) -> dict[str, Any]:
        """The arguments of the model's own forward, for a prompt and one answer."""
        ids = torch.cat([prompt.ids, answer])[None]
        inputs = {**prompt.processor_output, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name, value in prompt.processor_output.items():
            if name.endswith("token_type_ids"):
                inputs[name] = pad(value, (0, len(answer)))
        return inputs

    def step_inputs(self, prompt: Prompt, tokens: Int[Tensor, "batch"], fed: int) -> dict[str, Any]:
        """The arguments for one step of decoding, after ``fed`` earlier steps."""
        return {"input_ids": tokens[:, None]}


def _ordinary(kind: str) -> tuple[Sample, list[Image | Clip]]:
    """A question about an image, a video or text alone, which no processor should refuse."""
    clip = Clip(np.zeros((4, 224, 224, 3), np.uint8), [0, 1, 2, 3])
    media: list[Image | Clip] = [] if kind == "text" else [clip if kind == "video" else new("RGB", (224, 224))]
    content = [{"type": kind}] * len(media) + [{"type": "text", "text": "What is this?"}]
    return Sample([{"role": "user", "content": content}]), media
