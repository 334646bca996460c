"""Rollouts on their way to other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.utils.devices import upload

_NOT_SENT = ("prompts", "completion_mask", "token_advantage", "_tally")


@dataclass
class _Tokens:
    values: Shaped[Tensor, "completion_token ..."]


class Unpadded:
    """Rollouts that have no credit yet, on the CPU and without padding, pixels or what can be recomputed."""

    def __init__(self, rollouts: Rollouts) -> None:
        self.prompts = [prompt.for_other_ranks() for prompt in rollouts.prompts]
        self._lengths = rollouts.lengths.cpu()
        self._width = rollouts.completion_mask.shape[1]
        places = self._places(rollouts.group.device)

        def strip(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            per_token = value.shape[:2] == rollouts.completion_mask.shape
            return _Tokens(value.flatten(0, 1)[places].cpu()) if per_token else value.cpu()

        inserts = [
            tuple(replace(each, context=each.context.for_other_ranks()) for each in own) for own in rollouts.inserts
        ]
        fields = vars(replace(rollouts, completion_ids=rollouts.completion_ids.int(), inserts=inserts))
        self._fields = _map(strip, {name: value for name, value in fields.items() if name not in _NOT_SENT})

    def padded(self, prompts: list[Prompt], device: torch.device) -> Rollouts:
        """The padded rollouts, with these prompts."""
        mask, places = upload(self._mask(), device), self._places(device)

        def pad(value: Any) -> Any:
            if not isinstance(value, _Tokens):
                return upload(value, device) if isinstance(value, Tensor) else value
            tokens = upload(value.values, device)
            blank = tokens.new_zeros(mask.numel(), *tokens.shape[1:])
            return blank.index_copy_(0, places, tokens).unflatten(0, mask.shape)

        fields = _map(pad, self._fields)
        fields["completion_ids"] = fields["completion_ids"].long()
        return Rollouts(prompts=prompts, completion_mask=mask, **fields)

    def _mask(self) -> Bool[Tensor, "batch token"]:
        return torch.arange(self._width) < self._lengths[:, None]

    def _places(self, device: torch.device) -> Int[Tensor, "completion_token"]:
        return upload(self._mask().flatten().nonzero()[:, 0], device)


def _map(change: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _map(change, value) if isinstance(value, dict) else change(value) for name, value in fields.items()}
