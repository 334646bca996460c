"""The shared-prefix path: each prompt runs once for all its answers, in sampling and in scoring."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.policy.attention import DecodeLayout, Layout, PackedLayout
from mmrl.policy.packing import PackedRow, fill_batches, pack, token_budget
from mmrl.policy.path import Group
from mmrl.policy.remaking import remaking
from mmrl.policy.similarity import SimilarityMeter
from mmrl.policy.tower import Tower
from mmrl.prompt import Prompt


class SharedPrefixPath:
    """Drives the model's own language model with packed rows.

    Args:
        model: The whole vision-language model.
        tower: The source of its vision features.
        budget: The most tokens in one prefill, or None for the default.
    """

    shares_prefix = True

    def __init__(self, model: Any, tower: Tower, budget: int | None) -> None:
        self.model = model
        self.language_model = model.get_decoder()
        self.tower = tower
        self.budget = budget

    def states(self, groups: Sequence[Group], similarity: bool) -> tuple[Tensor, Tensor | None]:
        row = pack(groups, feed_last_token=similarity, device=self.model.device)
        meter = SimilarityMeter(len(groups)) if similarity else None
        if meter:
            meter.start(row.vision_of, row.answer_to)
        hidden = self.run_row(row, meter)
        return hidden[row.predictors], meter.result() if meter else None

    def project(self, states: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(states)

    def decoder(self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool) -> "_Decoder":
        return _Decoder(self, prompts, group_size, max_new_tokens, similarity)

    def run_row(
        self, row: PackedRow, meter: SimilarityMeter | None, layout: Layout | None = None
    ) -> Float[Tensor, "token dim"]:
        """The last hidden states of a packed row."""
        embeddings = self.model.get_input_embeddings()(row.ids)
        extra: dict[str, Any] = {}
        if (features := self.tower(row.prompts)) is not None:
            vision = row.vision_of >= 0
            embeddings = embeddings.index_put((vision,), features[:, 0].to(embeddings.dtype))
            extra = self.tower.adapter.language_inputs(features, vision[None])
        return self.run(embeddings[None], row.positions[:, None], layout or PackedLayout(row.spans), meter, **extra)[0]

    def run(
        self,
        embeddings: Float[Tensor, "batch token dim"],
        positions: Int[Tensor, "axis batch token"],
        layout: Layout,
        meter: SimilarityMeter | None,
        **extra: Any,
    ) -> Float[Tensor, "batch token dim"]:
        """The language model's last hidden states. The meter sees what ``output_hidden_states`` would list."""
        with ExitStack() as hooks:
            if torch.is_grad_enabled():
                hooks.enter_context(remaking())
            if meter:
                meter.observe(embeddings)
                for layer in self.language_model.layers[:-1]:
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, output: meter.observe(output)))
            hidden = self.language_model(
                inputs_embeds=embeddings,
                position_ids=positions.squeeze(0),
                # transformers hands on a mask of four axes as it is. Without one it would build a dense mask.
                attention_mask=embeddings.new_empty(1, 1, 0, 0),
                use_cache=False,
                layout=layout,
                **extra,
            ).last_hidden_state
        if meter:
            meter.observe(hidden)
        return hidden


class _Decoder:
    def __init__(
        self, path: SharedPrefixPath, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool
    ) -> None:
        device = path.model.device
        lengths = [len(prompt) for prompt in prompts]
        self.path = path
        self.group_size = group_size
        self.axes = len(prompts[0].positions)
        self.position = torch.tensor([prompt.next_position for prompt in prompts], device=device)
        self.cache = DecodeLayout(lengths, group_size, max_new_tokens, device)
        self.meter = SimilarityMeter(len(prompts)) if similarity else None
        batches = fill_batches(lengths, token_budget(path.budget, prompts, device))
        last = torch.cat([self._prefill(prompts, batch) for batch in batches])
        self.logits = path.project(last).repeat_interleave(group_size, dim=0)

    def _prefill(self, prompts: Sequence[Prompt], batch: range) -> Float[Tensor, "prompt dim"]:
        row = pack([Group(prompts[index], []) for index in batch], False, self.position.device)
        if self.meter:
            self.meter.start(torch.where(row.vision_of >= 0, row.vision_of + batch.start, -1), row.answer_to)
        layout = PackedLayout(row.spans, lambda layer, n, k, v: self.cache.store(layer, batch[n], k, v))
        hidden = self.path.run_row(row, self.meter, layout)
        return hidden[torch.tensor([length for length, _ in row.spans]).cumsum(0) - 1]

    def feed(self, rows: Int[Tensor, "live"], tokens: Int[Tensor, "live"]) -> Float[Tensor, "live"] | None:
        prompt = rows // self.group_size
        self.cache.advance(rows)
        if self.meter:
            self.meter.start_decoding(prompt)
        embeddings = self.path.model.get_input_embeddings()(tokens[:, None])
        positions = self.position[prompt, None].expand(self.axes, -1, -1)
        self.logits = self.path.project(self.path.run(embeddings, positions, self.cache, self.meter)[:, 0])
        self.position += 1
        return self.meter.result() if self.meter else None
