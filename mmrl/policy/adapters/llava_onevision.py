"""LLaVA-OneVision: a lone image is a thumbnail and a grid of tiles. One of several, or a frame, is a single tile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.image_processing_utils import select_best_resolution

from mmrl.policy.adapters.family import KEEP_8_BIT
from mmrl.policy.adapters.tiles import TileAdapter
from mmrl.records.prompt import Medium
from mmrl.records.sample import Sample
from mmrl.utils.errors import require


class LlavaOnevisionAdapter(TileAdapter):
    """For the ``llava-hf`` checkpoints."""

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        # The processor counts an image's tokens by its own settings, and the model makes them by its config's.
        for name, found, expected in [
            ("size", self.tile, config.vision_config.image_size),
            ("image_grid_pinpoints", processor.image_processor.image_grid_pinpoints, config.image_grid_pinpoints),
            ("vision_aspect_ratio", processor.vision_aspect_ratio, config.vision_aspect_ratio),
        ]:
            require(
                found == expected,
                f"The processor's {name} differs from that of the model's config, {expected!r:.60}. "
                "Make the two equal, in --model.processor_kwargs or in config.json.",
            )

    def _max_pixels_error(self, max_pixels: int) -> str | None:
        if self.tile**2 <= max_pixels:
            return None
        return f"this model reads frames at {self.tile} x {self.tile} only. Take fewer frames instead"

    def _images(self, sample: Sample, images: list[Image]) -> Iterator[tuple[Medium, str]]:
        if len(images) == 1 and (most := sample.image_options.get(0, {}).get("max_pixels")):
            images = [self._within(images[0], most)]
        output = self.processor.image_processor([images], return_tensors="pt", **KEEP_8_BIT)
        for index, (image, tiles) in enumerate(zip(images, output["pixel_values"], strict=True)):
            medium = Medium.of(tiles.to(torch.uint8), size=(image.height, image.width))
            yield medium, self.processor.replace_image_token(output, index)

    def _within(self, image: Image, max_pixels: int) -> Image:
        """The image, made smaller until its tiles and thumbnail keep to the limit, or until one tile covers it."""
        grids, (width, height) = self.config.image_grid_pinpoints, image.size
        while max(width, height) > self.tile:
            if math.prod(select_best_resolution((height, width), grids)) + self.tile**2 <= max_pixels:
                break
            width, height = (max(1, int(side * 0.95)) for side in (width, height))
        return image.resize((width, height), Resampling.BICUBIC)

    def token_count(self, medium: Medium) -> int:
        """How many vision tokens it has. The template puts nothing between one medium's and the next's."""
        pixels, processor = medium.pixels[None], self.processor
        if medium.times:
            return processor.replace_video_token({"pixel_values_videos": pixels}, 0).count(processor.video_token)
        images = 1 if len(medium.pixels) > 1 else 2
        inputs = {"pixel_values": pixels, "image_sizes": [medium.size], "batch_num_images": [images]}
        return processor.replace_image_token(inputs, 0).count(processor.image_token)

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        inputs = {}
        if images := [medium for medium in media if not medium.times]:
            inputs["pixel_values"] = pad_sequence([self._normalise(image.pixels) for image in images], batch_first=True)
            inputs["image_sizes"] = torch.tensor([image.size for image in images])
            # An image is tiled only if it comes alone, as each observation's may.
            runs = [(tiled, len(list(run))) for tiled, run in groupby(len(image.pixels) > 1 for image in images)]
            inputs["batch_num_images"] = torch.tensor(
                [n for tiled, count in runs for n in ([1] * count if tiled else [count])]
            )
        if videos := [medium.pixels for medium in media if medium.times]:
            require(
                len(set(map(len, videos))) == 1,
                "LLaVA-OneVision's own forward needs a prompt's videos to have equally many frames. "
                "Leave --model.share_prefix unset.",
            )
            inputs["pixel_values_videos"] = torch.stack([self._normalise(video) for video in videos])
        return inputs

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        # As one of several images, a tile comes back whole, with one newline feature after it.
        sizes, several = [(self.tile, self.tile)] * len(units), [max(2, len(units))]
        output = model.base_model.get_image_features(
            self._on_device(model, units), sizes, batch_num_images=several, return_dict=True
        )
        return [features[:-1, None] for features in output.pooler_output]

    def arrange(self, model: Any, medium: Medium, units: Sequence[Tensor]) -> Sequence[Tensor]:
        base, tiles = model.base_model, torch.stack(list(units))[:, :, 0]
        newline = base.image_newline.to(tiles.dtype)
        if medium.times:
            return [base.apply_pooling(tiles).flatten(0, 1)[:, None], newline[None, None]]
        packed, _ = base.pack_image_features([tiles], [medium.size], newline, self.config.vision_aspect_ratio)
        return [packed[0][:, None]]
