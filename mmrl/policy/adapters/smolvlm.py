"""SmolVLM: square tiles of one size, and ordinary positions."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from mmrl.policy.adapters.family import KEEP_8_BIT, FamilyAdapter
from mmrl.policy.adapters.timing import video_metadata
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Sample
from mmrl.utils.devices import upload
from mmrl.utils.errors import require


class SmolVLMAdapter(FamilyAdapter):
    """For SmolVLM and SmolVLM2."""

    writes_times = True

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        self.tile = processor.image_processor.max_image_size["longest_edge"]
        patch = config.vision_config.patch_size
        cell = patch * config.scale_factor
        # The vision encoder drops what is left of a patch: the 2.2B model has tiles of 384 pixels and patches of 14.
        require(
            self.tile >= cell and self.tile // patch % config.scale_factor == 0,
            f"This model reads images in cells of {cell} pixels, but max_image_size is {self.tile}. "
            f"Set it to a multiple of {cell} in --model.processor_kwargs.",
        )
        # The processor does not work this out when the tile size is changed.
        processor.image_seq_len = (self.tile // cell) ** 2

    def _max_pixels_error(self, max_pixels: int) -> str | None:
        if self.tile**2 <= max_pixels:
            return None
        return f"this model reads frames at {self.tile} x {self.tile}. Set max_image_size in --model.processor_kwargs"

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        first, *rest = re.split("<image>|<video>", text)
        prepared, pieces = [], [first]
        limits = (sample.image_options.get(index, {}).get("max_pixels") for index in count())
        for item, after in zip(media, rest, strict=True):
            medium, tokens = self._video(item) if isinstance(item, Clip) else self._image(item, next(limits))
            prepared.append(medium)
            pieces += [tokens, after]
        ids = self.tokenizer("".join(pieces), **self._text_options(text))["input_ids"][0]
        return Prompt(sample, text, ids, self._vision_mask(ids), torch.arange(len(ids))[None], prepared)

    def _image(self, image: Image, max_pixels: int | None) -> tuple[Medium, str]:
        settings: dict[str, Any] = {"return_row_col_info": True, "return_tensors": "pt", **KEEP_8_BIT}
        if max_pixels:  # the processor would enlarge it again. One tile is the thumbnail.
            side = self.tile * math.isqrt(max(2, int(max_pixels // self.tile**2)) - 1)
            settings["size"] = {"longest_edge": min(side, self.processor.image_processor.size["longest_edge"])}
        output = self.processor.image_processor([[image]], **settings)
        return Medium.of(output["pixel_values"][0].to(torch.uint8)), self.processor.replace_image_token(output, 0)

    def _video(self, clip: Clip) -> tuple[Medium, str]:
        # Straight to the tile. The video processor would get there by way of a larger size.
        medium = self._resized(clip, self.tile, self.tile)
        metadata = VideoMetadata(**video_metadata(medium.times, len(medium.pixels)))
        # Older releases of transformers count the frames from the pixels.
        inputs = {"video_metadata": [metadata], "pixel_values": medium.pixels[None]}
        return medium, self.processor.replace_video_token(inputs, 0)

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        return {"pixel_values": self._normalise(torch.cat([medium.pixels for medium in media]))[None]}

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        pixels = self._normalise(upload(torch.cat(list(units)), model.device)).to(model.dtype)
        features = model.base_model.connector(model.base_model.vision_model(pixel_values=pixels).last_hidden_state)
        return features[:, :, None].unbind()
