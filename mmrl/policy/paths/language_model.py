"""What the packed and the padded path share: they call the language model themselves, on cached vision features."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.similarity import SimilarityMeter
from mmrl.policy.vision_encoder import VisionEncoder
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class LanguageModelPath:
    """Its states are the LM head's input.

    Args:
        model: The whole model.
        vision_encoder: The source of its vision features.
    """

    def __init__(self, model: Any, vision_encoder: VisionEncoder) -> None:
        self.model = model
        self.language_model = model.get_decoder()
        self.vision_encoder = vision_encoder
        self.adapter = vision_encoder.adapter
        self.varlen = False

    def use_varlen(self, varlen: bool) -> None:
        """Choose between variable-length attention, which a CPU does not have, and SDPA."""
        if varlen != self.varlen:
            self.varlen = varlen
            self.adapter.use_varlen(self.model, varlen)

    def project(self, states: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(states)

    def embed(
        self, ids: Int[Tensor, "row token"], vision: Bool[Tensor, "row token"], prompts: Sequence[Prompt]
    ) -> tuple[Float[Tensor, "row token dim"], dict[str, Any]]:
        """The embeddings with the prompts' media in them, and further arguments. ``vision`` is on the CPU."""
        embeddings = self.model.get_input_embeddings()(ids)
        if (features := self.vision_encoder(prompts)) is None:
            return embeddings, {}
        places = upload(vision.flatten().nonzero()[:, 0], embeddings.device)
        filled = embeddings.flatten(0, 1).index_copy(0, places, features[:, 0].to(embeddings.dtype))
        return filled.view_as(embeddings), self.adapter.language_inputs(features, vision)

    def run_layers(
        self, embeddings: Float[Tensor, "row token dim"], meter: SimilarityMeter | None, **inputs: Any
    ) -> Float[Tensor, "row token dim"]:
        """The last hidden states. The meter sees what ``output_hidden_states`` would list."""
        with ExitStack() as hooks:
            if meter:
                meter.observe(embeddings)
                for layer in self.language_model.layers[:-1]:
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, output: meter.observe(output)))
            hidden = self.language_model(inputs_embeds=embeddings, **inputs).last_hidden_state
        if meter:
            meter.observe(hidden)
        return hidden
