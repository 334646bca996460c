"""How much each later token depends on what a tool returned. This signal is mmrl's own."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.policy import LOGP
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal
from mmrl.signals.counterfactual import ViewLogp
from mmrl.signals.views import View


@dataclass
class HiddenObservations(View):
    """No token may attend to what came back. The chat's markup stays, and all tokens keep their position ids."""

    name = "no_observations"
    alters_media = False

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        return prompt

    def insert_of(self, insert: Insert, seed: int, answer: str = "") -> Insert:
        context, kept = insert.context, ~insert.context.vision_mask
        kept[slice(*insert.content)] = False
        kept[-1] = True  # it predicts the turn's first token
        if not insert.at or kept.all():
            return insert
        changes = {"ids": context.ids[kept], "vision_mask": ~kept[kept], "positions": context.positions[:, kept]}
        return replace(insert, context=replace(context, media=[], **changes))  # type: ignore[arg-type]


class ToolDependence(Signal):
    """A token's log-prob, less that with all observations hidden. It is 0 in the first turn."""

    name = "tool_dependence"
    needs = (LOGP,)

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        fall = rollouts.signals[LOGP] - ViewLogp(HiddenObservations())(rollouts, models)
        return fall.where(rollouts.turn > 0, 0)
