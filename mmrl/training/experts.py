"""What a mixture of experts adds to an update: the experts' load, and the router loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.objectives.loss import Loss
from mmrl.objectives.router import RouterLoss
from mmrl.policy.expert_load import ExpertLoad
from mmrl.policy.policy import Policy
from mmrl.policy.routers import find_routers
from mmrl.policy.routing import observed_by
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.ranks import Ranks
from mmrl.utils.devices import upload
from mmrl.utils.errors import require


class ExpertUpdate:
    """For one update, on every rank. It does nothing for a dense model."""

    def __init__(self, policy: Policy, ranks: Ranks, loss: Loss) -> None:
        self.policy = policy
        self.ranks = ranks
        self.routers = find_routers(policy.model)
        self.term = next((term for term in loss.terms if isinstance(term, RouterLoss)), None)
        require(
            bool(self.routers) or not self.term,
            f"{type(policy.model).__name__} reports no router to transformers, so RouterLoss has nothing to read. "
            "Take it out of --model.loss_terms.",
        )
        self.load = ExpertLoad(self.routers, with_probabilities=bool(self.term))
        self._whole: tuple[Int[Tensor, "router expert"] | None, int] | None = None

    @torch.no_grad()
    def count_ahead(self, share: Rollouts, batches: Sequence[list[int]]) -> None:
        """The router loss needs the whole update's load before the first backward pass, which may take a pass."""
        if not self.term or len(batches) < 2:
            return
        load = ExpertLoad(self.routers)
        if not self.policy.options.freeze_vision:
            self.policy.forget_features()  # they may be from before the last update
        with in_lockstep(self.policy, self.ranks), self.ranks.together(), observed_by(load):
            for rows in filter(None, batches):
                self.policy(partial(self.policy.states, share.select(rows)))
        self._whole = self._of_all_ranks(load)

    @contextmanager
    def counting(self, filler: bool) -> Iterator[None]:
        """Around a micro-batch's own forward pass."""
        self.load.probabilities = None
        with observed_by(self.load if self.routers and not filler else None):
            yield

    def add_loss(self, losses: dict[str, Float[Tensor, ""]]) -> None:
        """Add the last micro-batch's share of the router loss."""
        if not self.term:
            return
        counts, tokens = self._whole = self._whole or self._of_all_ranks(self.load)
        if (probabilities := self.load.probabilities) is not None and counts is not None:
            losses[self.term.name] = self.term.share(probabilities, upload(counts, probabilities.device), tokens)
            losses["loss"] = losses["loss"] + self.term.coef * losses[self.term.name]

    def log(self, update: Rollouts) -> None:
        """Log how evenly the experts were loaded, as means over the layers."""
        if not self.routers:
            return
        counts, _ = self._whole or self._of_all_ranks(self.load)
        if counts is not None:
            update.log("experts/max_load", counts.amax(dim=1) / counts.float().mean(dim=1))
            update.log("experts/idle", counts == 0)

    def _of_all_ranks(self, load: ExpertLoad) -> tuple[Int[Tensor, "router expert"] | None, int]:
        """The counts, on the CPU, and the tokens."""
        parts = self.ranks.gather((None if load.counts is None else load.counts.cpu(), load.tokens))
        counts = [each for each, _ in parts if each is not None]
        return torch.stack(counts).sum(dim=0) if counts else None, sum(tokens for _, tokens in parts)
