"""Counts the tokens that each expert gets, on the device and with no host sync."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.policy.routers import Router, reading
from mmrl.policy.routing import Span
from mmrl.utils.devices import upload
from mmrl.utils.errors import require


class ExpertLoad:
    """An ``Observer``. A prompt counts once for each of its completions, whether or not the path shares it.

    Args:
        routers: The model's.
        with_probabilities: Whether to sum the routers' softmax too, with its gradient.

    Attributes:
        counts: How often each expert was chosen, or None before any pass.
        probabilities: Summed over tokens and routers.
        tokens: How many were seen.
    """

    def __init__(self, routers: list[Router], with_probabilities: bool = False) -> None:
        self.routers = routers
        self.with_probabilities = with_probabilities
        self.counts: Int[Tensor, "router expert"] | None = None
        self.probabilities: Float[Tensor, "expert"] | None = None
        self.tokens = 0

    @contextmanager
    def over(self, spans: list[Span]) -> Iterator[None]:
        seen: dict[int, tuple[Tensor, Tensor]] = {}
        # Nothing is computed within the layers, or gradient checkpointing would have to compute it again.
        with reading(self.routers, lambda number, logits, chosen: seen.update({number: (logits, chosen)})):
            yield
        shapes = {(logits.shape, chosen.shape) for logits, chosen in seen.values()}
        length = max(span.rows.stop for span in spans)
        if len(seen) < len(self.routers) or len(shapes) > 1 or len(seen[0][1]) < length:
            require(
                not self.with_probabilities,
                "RouterLoss needs routers that each see every token and have equally many experts, and this model's "
                "do not. Take it out of --model.loss_terms.",
            )
            return
        weights = torch.zeros(len(seen[0][1]), dtype=torch.long)
        for span in spans:
            weights[span.rows] = span.copies
            self.tokens += span.copies * (span.rows.stop - span.rows.start)
        self._add([seen[number] for number in range(len(seen))], upload(weights, seen[0][1].device))

    def _add(self, seen: list[tuple[Tensor, Tensor]], weights: Int[Tensor, "token"]) -> None:
        chosen = torch.stack([chosen for _, chosen in seen])
        if self.counts is None:
            self.counts = chosen.new_zeros(len(seen), seen[0][0].shape[1])
        self.counts.scatter_add_(1, chosen.flatten(1), weights[:, None].expand_as(chosen).flatten(1))
        for logits, _ in seen if self.with_probabilities else []:
            summed = (logits.softmax(dim=1, dtype=torch.float32) * weights[:, None]).sum(dim=0)
            self.probabilities = summed if self.probabilities is None else self.probabilities + summed
