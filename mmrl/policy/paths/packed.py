"""The shared-prefix path: each prompt runs once for all its completions, in sampling and in scoring."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.paths.attention import PackedLayout, Watcher
from mmrl.policy.paths.base import Group
from mmrl.policy.paths.decoding import PackedDecoder
from mmrl.policy.paths.packing import PackedRow, pack
from mmrl.policy.similarity import SimilarityMeter
from mmrl.policy.speedups.recompute import recomputing
from mmrl.policy.vision_encoder import VisionEncoder
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class SharedPrefixPath:
    """Drives the model's own language model with packed rows.

    Args:
        model: The whole vision-language model.
        vision_encoder: The source of its vision features.
        budget: The most tokens in one prefill, or None for the default.
        recompute: Whether the backward pass recomputes cheap activations.
    """

    shares_prefix = True

    def __init__(self, model: Any, vision_encoder: VisionEncoder, budget: int | None, recompute: bool) -> None:
        self.model = model
        self.language_model = model.get_decoder()
        self.vision_encoder = vision_encoder
        self.budget = budget
        self.recompute = recompute
        self.varlen = False

    def use_varlen(self, varlen: bool) -> None:
        """Choose between variable-length attention, which a CPU does not have, and SDPA."""
        if varlen != self.varlen:
            self.varlen = varlen
            self.vision_encoder.adapter.use_varlen(self.model, varlen)

    def states(self, groups: Sequence[Group], similarity: bool) -> tuple[Tensor, Tensor | None]:
        row = pack(groups, feed_last_token=similarity, device=self.model.device)
        meter = SimilarityMeter(len(groups)) if similarity else None
        if meter:
            meter.start(row.vision_of, row.completion_of, self.model.device)
        hidden = self.run_row(row, meter)
        return hidden[row.predictors], meter.result() if meter else None

    def project(self, states: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(states)

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> PackedDecoder:
        return PackedDecoder(self, prompts, group_size, max_new_tokens, similarity, compiled)

    def run_row(
        self, row: PackedRow, meter: SimilarityMeter | None, watcher: Watcher | None = None
    ) -> Float[Tensor, "token dim"]:
        """The last hidden states of a packed row. The meter sees what ``output_hidden_states`` would list."""
        embeddings = self.model.get_input_embeddings()(row.ids)
        extra: dict[str, Any] = {}
        if (features := self.vision_encoder(row.prompts)) is not None:
            vision = row.vision_of >= 0
            places = upload(vision.nonzero()[:, 0], embeddings.device)
            embeddings = embeddings.index_copy(0, places, features[:, 0].to(embeddings.dtype))
            extra = self.vision_encoder.adapter.language_inputs(features, vision[None])
        with ExitStack() as hooks:
            if self.recompute and torch.is_grad_enabled():
                hooks.enter_context(recomputing())
            if meter:
                meter.observe(embeddings)
                for layer in self.language_model.layers[:-1]:
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, output: meter.observe(output)))
            hidden = self.language_model(
                inputs_embeds=embeddings[None],
                position_ids=row.positions[:, None].squeeze(0),
                # transformers passes a 4D mask through. Without one it would build a dense mask.
                attention_mask=embeddings.new_empty(1, 1, 0, 0),
                use_cache=False,
                layout=PackedLayout(row.forest, embeddings.device, self.varlen, watcher),
                **extra,
            ).last_hidden_state
        if meter:
            meter.observe(hidden)
        return hidden.squeeze(0)
