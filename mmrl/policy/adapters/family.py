"""What an adapter must know for its family to take the packed or the padded path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, resize

from mmrl.policy.adapters.base import Adapter
from mmrl.policy.paths.packing import completion_positions
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.utils.devices import upload

# Processors resize in 8 bits. Stopping there keeps a prompt a quarter of the size until it is encoded.
KEEP_8_BIT = {"do_rescale": False, "do_normalize": False}


class FamilyAdapter(Adapter, ABC):
    """Prepares media as ``Medium`` records, runs the vision encoder on them, and numbers positions.

    Attributes:
        frames_per_unit: How many consecutive frames the vision encoder reads together. It never attends across units.
        causal: False if some tokens of a prompt attend to later ones, as ``attention_mask`` says.
    """

    frames_per_unit = 1
    causal = True

    @property
    def knows_model(self) -> bool:
        return True

    @abstractmethod
    def encode(
        self, model: Any, units: Sequence[UInt8[Tensor, "frame 3 height width"]]
    ) -> Sequence[Float[Tensor, "token level dim"]]:
        """Run the vision encoder and connector on CPU pixels. Level 0 replaces the placeholders' embeddings."""

    @abstractmethod
    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        """The media as the model's own forward takes them."""

    def arrange(
        self, model: Any, medium: Medium, units: Sequence[Float[Tensor, "token level dim"]]
    ) -> Sequence[Float[Tensor, "token level dim"]]:
        """The features of a medium's tokens, in pieces, from what ``encode`` gave for its units."""
        return units

    def attention_mask(
        self,
        model: Any,
        embeddings: Float[Tensor, "row token dim"],
        real: Bool[Tensor, "row token"] | None,
        vision_mask: Bool[Tensor, "row token"],
        cache: Any,
    ) -> Any:
        """The language model's argument on the padded path. ``real`` is False on padding that must be masked."""
        return real

    def use_varlen(self, model: Any, varlen: bool) -> None:
        """Choose the vision encoder's attention, if it has sequences of unequal length."""
        return

    def language_inputs(
        self, features: Float[Tensor, "vision level dim"], vision_mask: Bool[Tensor, "1 token"]
    ) -> dict[str, Any]:
        """Further arguments for the language model, from the levels above 0 and a mask on the CPU."""
        return {}

    def model_inputs(self, prompt: Prompt, completion: Int[Tensor, "token"]) -> dict[str, Any]:
        positions = torch.cat([prompt.positions, completion_positions(prompt, len(completion))], dim=1)
        media = self.media_inputs(prompt.media) if prompt.media else {}
        return {**super().model_inputs(prompt, completion), **media, "position_ids": positions[:, None].squeeze(0)}

    def step_inputs(self, prompt: Prompt, tokens: Int[Tensor, "batch"], fed: int) -> dict[str, Any]:
        positions = torch.full((len(prompt.positions), len(tokens), 1), prompt.next_position + fed)
        return {"input_ids": tokens[:, None], "position_ids": positions.squeeze(0)}

    def _resized(self, clip: Clip, height: int, width: int) -> Medium:
        """The video at this size, with its last frame repeated to fill a unit."""
        pixels = torch.from_numpy(clip.frames.copy()).permute(0, 3, 1, 2)
        pixels = resize(pixels, [height, width], InterpolationMode.BICUBIC, antialias=True)
        repeats = pixels[-1:].expand(-len(clip) % self.frames_per_unit, -1, -1, -1)
        return Medium.of(torch.cat([pixels, repeats]), clip.times)

    def _normalise(self, pixels: UInt8[Tensor, "item 3 *place"]) -> Float[Tensor, "item 3 *place"]:
        """What the image processor was told to leave out. Not all of transformers' processors can do it to a tensor."""
        settings = self.processor.image_processor
        mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        both = torch.stack([torch.tensor(each, dtype=torch.float32).expand(3) for each in (mean, deviation)])
        both = upload(both * (1 / settings.rescale_factor if settings.do_rescale else 1), pixels.device)
        mean, deviation = both.view(2, 3, *[1] * (pixels.ndim - 2))
        return (pixels - mean).div_(deviation)
