"""InternVL, in transformers' own format: an image is a grid of tiles and a thumbnail, and frames are numbered."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from mmrl.policy.adapters.family import KEEP_8_BIT
from mmrl.policy.adapters.tiles import TileAdapter
from mmrl.records.prompt import Medium
from mmrl.records.sample import Sample
from mmrl.utils.errors import require


class InternVLAdapter(TileAdapter):
    """For the checkpoints of InternVL 2.5, 3 and 3.5 whose names end in ``-hf``."""

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        cell = round(config.vision_config.patch_size[0] / config.downsample_ratio)
        require(
            self.tile % cell == 0,
            f"This model reads images in cells of {cell} pixels, but a tile has {self.tile}. "
            f"Set the height and width of size to a multiple of {cell} in --model.processor_kwargs.",
        )
        # The processor does not work this out when the tile size is changed.
        processor.image_seq_length = (self.tile // cell) ** 2

    def _max_pixels_error(self, max_pixels: int) -> str | None:
        if self.tile**2 <= max_pixels:
            return None
        return f"this model reads frames at {self.tile} x {self.tile}. Set size in --model.processor_kwargs"

    def _images(self, sample: Sample, images: list[Image]) -> Iterator[tuple[Medium, str]]:
        for index, image in enumerate(images):
            settings: dict[str, Any] = dict(KEEP_8_BIT)
            # A smaller image would get as many tiles, since their grid follows its shape. One is the thumbnail.
            if most := sample.image_options.get(index, {}).get("max_pixels"):
                own = self.processor.image_processor
                count = min(own.max_patches, max(1, int(most // self.tile**2) - 1))
                settings |= {"max_patches": count, "min_patches": min(own.min_patches, count)}
            # Through the whole processor, since the image processor by itself cuts no tiles.
            options = {"images_kwargs": settings, "return_tensors": "pt"}
            tiles = self.processor(text=[self.processor.image_token], images=[image], **options)["pixel_values"]
            yield Medium.of(tiles.to(torch.uint8)), self.processor.replace_image_token({"num_patches": [len(tiles)]}, 0)

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        return {"pixel_values": self._normalise(torch.cat([medium.pixels for medium in media]))}

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        features = model.base_model.get_image_features(self._on_device(model, units), return_dict=True).pooler_output
        return features[:, :, None].unbind()
