"""Gemma 3: square images of one size, whose tokens attend to each other in both directions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.adapters.family import KEEP_8_BIT, FamilyAdapter
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Sample
from mmrl.utils.devices import upload


class Gemma3Adapter(FamilyAdapter):
    """For Gemma 3. With pan and scan, each crop counts as an image."""

    causal = False

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        # The processor's own defaults would override these settings of its image processor.
        self.cropping = {name: value for name, value in processor_kwargs.items() if "pan_and_scan" in name}

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        options = self._text_options(text) | {"images_kwargs": KEEP_8_BIT | self.cropping}
        output = self.processor(text=[text], images=[list(media)] if media else None, **options)
        ids = output["input_ids"][0]
        prepared = [Medium.of(pixels[None].to(torch.uint8)) for pixels in output.get("pixel_values", [])]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None], prepared)

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        return {"pixel_values": self._normalise(torch.cat([medium.pixels for medium in media]))}

    def model_inputs(self, prompt: Prompt, completion: Int[Tensor, "token"]) -> dict[str, Any]:
        kinds = pad(prompt.vision_mask.long(), (0, len(completion)))
        return {**super().model_inputs(prompt, completion), "token_type_ids": kinds[None]}

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        pixels = self._normalise(upload(torch.cat(list(units)), model.device)).to(model.dtype)
        return model.base_model.get_image_features(pixels, return_dict=True).pooler_output[:, :, None].unbind()

    def attention_mask(
        self,
        model: Any,
        embeddings: Float[Tensor, "row token dim"],
        real: Bool[Tensor, "row token"] | None,
        vision_mask: Bool[Tensor, "row token"],
        cache: Any,
    ) -> Any:
        kinds = upload(vision_mask.long(), embeddings.device) if vision_mask.any() else None
        return model.create_masks_for_generate(model.config, embeddings, real, cache, None, kinds)
