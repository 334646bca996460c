"""The plain path: the model's own forward on each whole sequence. It suits any model, and is the tests' oracle."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.policy.paths.base import Group
from mmrl.policy.paths.owners import Owners
from mmrl.policy.routing import routed
from mmrl.policy.similarity import SimilarityMeter
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class PlainPath:
    """Runs one sequence at a time, so nothing is padded.

    Its states are the model's own logits, since some models scale or cap theirs after the LM head.
    """

    shares_prefix = False

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self.model = model
        self.adapter = adapter

    def states(self, groups: Sequence[Group], similarity: bool) -> tuple[Tensor, Tensor | None]:
        logits, similarities = [], []
        for group in (each for whole in groups for each in whole.apart()):
            output, meter = self.run(group, similarity, use_cache=False)
            logits.append(output.logits[0, -len(group.completions[0]) - 1 : -1])
            similarities += [meter.result()] if meter else []
        return torch.cat(logits), torch.cat(similarities) if similarity else None

    def project(self, states: Tensor) -> Tensor:
        return states

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> "_Decoder":
        (prompt,) = prompts
        return _Decoder(self, prompt, group_size, similarity)

    def run(self, group: Group, similarity: bool, use_cache: bool) -> tuple[Any, SimilarityMeter | None]:
        """The model's output for a prompt and one completion. Its last logits are those of each token and the next."""
        for module in (self.model, self.model.base_model):
            if getattr(module, "rope_deltas", None) is not None:
                module.rope_deltas = None  # left by an earlier prompt, and it would shift this one's positions
        prompt, (tail,), meter = group.prompt, group.tails, None
        kept: Tensor | int = len(tail) + 1
        if tail.contexts:
            inputs = self.adapter.model_inputs(tail.after(prompt), tail.ids[:0])
            kept = upload(len(prompt) + torch.cat([tail.places - 1, tail.places[-1:]]), self.model.device)
        else:
            inputs = self.adapter.model_inputs(prompt, tail.ids)
        with routed([group], [0, len(prompt)]):
            output = self.call(inputs, similarity, use_cache=use_cache, logits_to_keep=kept)
        if isinstance(kept, Tensor) and output.logits.shape[1] > len(kept):  # the model does not take that argument
            output.logits = output.logits[:, kept]
        if similarity:
            owners = Owners()
            owners.add(prompt, [tail])
            meter = owners.meter(self.model.device)
            for hidden in output.hidden_states:
                meter.observe(hidden)
        return output, meter

    def call(self, inputs: dict[str, Any], hidden_states: bool, **options: Any) -> Any:
        """The model's forward, with its inputs moved to where it is."""
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = upload(value, self.model.device).to(
                    self.model.dtype if value.is_floating_point() else value.dtype
                )
        return self.model(**inputs, **options, output_hidden_states=hidden_states)


class _Decoder:
    def __init__(self, path: PlainPath, prompt: Prompt, group_size: int, similarity: bool) -> None:
        self.path = path
        self.prompt = prompt
        output, self.meter = path.run(Group(prompt, [prompt.ids[:0]]), similarity, use_cache=True)
        self.cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
        self.cache = output[self.cache_name]
        # The one such method that the caches of recurrent layers have too.
        self.cache.reorder_cache(output.logits.new_zeros(group_size, dtype=torch.long))
        self.logits = output.logits[:, -1].repeat(group_size, 1)
        self.completions = torch.arange(group_size)
        self.fed = 0

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        self.cache.reorder_cache(upload(torch.searchsorted(self.completions, completions), self.logits.device))
        self.completions = completions

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], Float[Tensor, "row"] | None]:
        inputs = self.path.adapter.step_inputs(self.prompt, tokens, self.fed)
        output = self.path.call(inputs, self.meter is not None, use_cache=True, **{self.cache_name: self.cache})
        self.fed += 1
        similarity = self.meter.of_step(output.hidden_states, torch.zeros_like(tokens)) if self.meter else None
        return output.logits[:, -1], similarity
