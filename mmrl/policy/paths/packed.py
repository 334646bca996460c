"""The packed path: each prompt runs once for all its completions, in sampling and in scoring."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.paths.attention import PackedLayout, Watcher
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
        meter = SimilarityMeter(len(groups)) if similarity else None
        if meter:
            meter.start(row.vision_of, row.completion_of, self.model.device)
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
        embeddings, extra = self.embed(row.ids[None], row.vision_of[None] >= 0, row.prompts)
        saving = recomputing() if self.recompute and torch.is_grad_enabled() else nullcontext()
        with routed(row.groups, row.forest.starts), saving:
            return self.run_layers(
                embeddings,
                meter,
                position_ids=row.positions[:, None].squeeze(0),
                # transformers passes a 4D mask through. Without one it would build a dense mask.
                attention_mask=embeddings.new_empty(1, 1, 0, 0),
                use_cache=False,
                layout=PackedLayout(row.forest, embeddings.device, self.varlen, watcher),
                **extra,
            ).squeeze(0)
