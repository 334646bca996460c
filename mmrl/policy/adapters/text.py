"""Text-only causal models, which have a tokenizer in the place of a processor."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from PIL.Image import Image
from torch import Tensor

from mmrl.policy.adapters.family import FamilyAdapter
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Message, Sample

# Their forward is the embedding, the decoder and the LM head, with nothing between. Others may scale or cap logits.
MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "olmo2", "smollm3"),
    *("gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)


class TextAdapter(FamilyAdapter):
    """For any ``AutoModelForCausalLM``. A model that is not of a known type takes the plain path."""

    reads_media = False

    @property
    def knows_model(self) -> bool:
        return self.config.model_type in MODEL_TYPES and not getattr(self.config, "final_logit_softcapping", None)

    def _as_template_takes(self, messages: Sequence[Message]) -> list[Message]:
        # These templates take a string as a message's content.
        return [{**each, "content": "".join(part["text"] for part in each["content"])} for each in messages]

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        ids = self.tokenizer(text, **self._text_options(text))["input_ids"][0]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None])

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        return []

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        return {}

    def model_inputs(self, prompt: Prompt, completion: Int[Tensor, "token"]) -> dict[str, Any]:
        inputs = super().model_inputs(prompt, completion)
        del inputs["position_ids"]  # they are the ordinary ones, and not every model takes them
        return inputs

    def step_inputs(self, prompt: Prompt, tokens: Int[Tensor, "batch"], fed: int) -> dict[str, Any]:
        return {"input_ids": tokens[:, None]}
