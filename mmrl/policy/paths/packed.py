"""The packed path: each prompt runs once for all its completions, in sampling and in scoring."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.paths.attention import Layout, PackedLayout, Watcher
from mmrl.policy.paths.base import Group
from mmrl.policy.paths.decoding import PackedDecoder
from mmrl.policy.paths.language_model import LanguageModelPath
from mmrl.policy.paths.packing import PackedRow, pack
from mmrl.policy.routing import routed
from mmrl.policy.similarity import SimilarityMeter
from mmrl.policy.speedups.recompute import recomputing
from mmrl.policy.vision_encoder import VisionEncoder
from mmrl.records.prompt import Prompt


class SharedPrefixPath(LanguageModelPath):
    """Drives the model's own language model with packed rows.

    Args:
        model: The whole model.
        vision_encoder: The source of its vision features.
        budget: The most tokens in one prefill, or None for the default.
        recompute: Whether the backward pass recomputes cheap activations.
    """

    shares_prefix = True

    def __init__(self, model: Any, vision_encoder: VisionEncoder, budget: int | None, recompute: bool) -> None:
        super().__init__(model, vision_encoder)
        self.budget = budget
        self.recompute = recompute
        # Where grouped_mm syncs, "auto" would pass the check of CUDA graphs on its few rows, and in a real batch's
        # graph copy an expert's weights for each token and choice. This way the check sees the sync.
        if getattr(self.language_model.config, "_experts_implementation", None) == "auto":
            self.language_model.set_experts_implementation("grouped_mm")

    def states(self, groups: Sequence[Group], similarity: bool) -> tuple[Tensor, Tensor | None]:
        row = pack(groups, feed_last_token=similarity, device=self.model.device)
        meter = row.owners.meter(self.model.device) if similarity else None
        hidden = self.run_row(row, meter)
        return hidden[row.predictors], meter.result() if meter else None

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> PackedDecoder:
        return PackedDecoder(self, prompts, group_size, max_new_tokens, similarity, compiled)

    def run_row(
        self, row: PackedRow, meter: SimilarityMeter | None, watcher: Watcher | None = None
    ) -> Float[Tensor, "token dim"]:
        """The last hidden states of a packed row."""
        layout = PackedLayout(row.forest, row.ids.device, self.varlen, watcher)
        with routed(row.groups, row.forest.starts):
            return self.run_layout(
                row.ids, row.owners.vision_of >= 0, row.positions, row.owners.contexts, layout, meter
            )

    def run_layout(
        self,
        ids: Int[Tensor, "token"],
        vision: Bool[Tensor, "token"],
        positions: Int[Tensor, "axis token"],
        contexts: Sequence[Prompt],
        layout: Layout,
        meter: SimilarityMeter | None = None,
    ) -> Float[Tensor, "token dim"]:
        """The same for any row, whose vision tokens, marked on the CPU, show the media of these contexts."""
        embeddings, extra = self.embed(ids[None], vision[None], contexts)
        with recomputing() if self.recompute and torch.is_grad_enabled() else nullcontext():
            return self.run_layers(
                embeddings,
                meter,
                position_ids=positions[:, None].squeeze(0),
                # transformers passes a 4D mask through. Without one it would build a dense mask.
                attention_mask=embeddings.new_empty(1, 1, 0, 0),
                use_cache=False,
                layout=layout,
                **extra,
            ).squeeze(0)
