"""Records the experts that a sampler chose, so that the trainer can replay them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.routers import Router, find_routers, has_experts, reading
from mmrl.policy.routing import Span
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.records.routes import Choices, Routes
from mmrl.utils.errors import MMRLError, require


def check_replay(config: Any) -> None:
    """Refuse a dense model, before its weights are loaded."""
    require(
        has_experts(config),
        f"replay_routing is for mixtures of experts, and this {config.model_type} model has none. "
        "Set --model.sampler.replay_routing false.",
    )


def routers_to_replay(model: Any) -> list[Router]:
    """The model's routers, of which it must have some."""
    routers = find_routers(model)
    require(
        bool(routers),
        f"{type(model).__name__} reports no router to transformers, so its routing cannot be replayed. "
        "Set --model.sampler.replay_routing false.",
    )
    return routers


class RouteRecorder:
    """For one batch of native decoding, as the ``Observer`` of its prefill. A step writes in place, with no sync."""

    def __init__(self, model: Any, prompts: Sequence[Prompt], sampling: Sampling) -> None:
        self.routers = routers_to_replay(model)
        self.prompts = prompts
        self.size = (len(prompts) * sampling.group_size, sampling.max_new_tokens)
        self.prefilled: dict[int, Choices] = {}
        self.steps = torch.empty(0)

    @contextmanager
    def over(self, spans: list[Span]) -> Iterator[None]:
        with self._choices(max(span.rows.stop for span in spans)) as seen:
            yield
        self.prefilled |= {id(span.prompt): seen[0][span.rows] for span in spans if span.completion is None}
        if not len(self.steps):
            self.steps = seen[0].new_zeros(*self.size, *seen[0].shape[1:])

    @contextmanager
    def feeding(self, completions: Int[Tensor, "row"], position: Int[Tensor, "1"]) -> Iterator[None]:
        """Around a step that feeds these completions their token at this position."""
        with self._choices(len(completions)) as seen:
            yield
        self.steps[completions, position] = seen[0]

    def store(self, ids: Tensor, mask: Tensor) -> None:
        """Give each prompt its routes. Its completions are consecutive rows."""
        lengths, size = mask.sum(dim=1).tolist(), len(ids) // len(self.prompts)
        steps, tokens = self.steps[:, : max(lengths)].cpu(), ids.tolist()
        for number, prompt in enumerate(self.prompts):
            rows = range(number * size, (number + 1) * size)
            found = {tuple(tokens[row][: lengths[row]]): steps[row, : lengths[row] - 1].clone() for row in rows}
            _keep(prompt, Routes(self.prefilled[id(prompt)].to("cpu", copy=True), found))

    @contextmanager
    def _choices(self, tokens: int) -> Iterator[list[Choices]]:
        """A list that gets the choices of all routers, once the block has ended."""
        seen: list[Tensor] = []
        result: list[Choices] = []
        with reading(self.routers, lambda _, __, chosen: seen.append(chosen)):
            yield result
        require(
            len(seen) == len(self.routers) and len({each.shape for each in seen}) == 1 and len(seen[0]) >= tokens,
            "replay_routing needs routers that each see every token once, and this model's do not. "
            "Set --model.sampler.replay_routing false.",
        )
        result.append(torch.stack(seen, dim=1).to(_dtype(self.routers)))


def store_reported(model: Any, prompt: Prompt, completions: Sequence[list[int]], reported: Any) -> None:
    """Give a prompt the routes that vLLM reported: an array for each completion, with the prompt and every layer."""
    routers = routers_to_replay(model)
    layers, routes = [router.layer for router in routers], None
    for ids, array in zip(completions, reported, strict=True):
        if array is None or len(array) != len(prompt) + len(ids) - 1:
            raise MMRLError(
                f"{prompt.sample.where}: vLLM did not report the experts of every token. Start a server with "
                "--enable-return-routed-experts, or set --model.sampler.replay_routing false."
            )
        choices = torch.from_numpy(array[:, layers].astype("int32")).to(_dtype(routers))
        routes = routes or Routes(choices[: len(prompt)].clone())  # the packed path runs the prompt once
        routes.completions[tuple(ids)] = choices[len(prompt) :].clone()
    if routes:
        _keep(prompt, routes)


def _keep(prompt: Prompt, routes: Routes) -> None:
    """A source may draw for one prompt several times."""
    prompt.routes = Routes(routes.prompt, (prompt.routes.completions if prompt.routes else {}) | routes.completions)


def _dtype(routers: list[Router]) -> torch.dtype:
    return torch.uint8 if all(0 < router.experts <= 256 for router in routers) else torch.int32
