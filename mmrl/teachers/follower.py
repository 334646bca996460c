"""A copy or a moving average of the policy. It holds only the trained weights, sharded as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from mmrl.policy.policy import Policy
from mmrl.scaling.sharding import local


class Follower:
    """Its weights take the place of the policy's for the teacher's passes, so no second model is built.

    Args:
        policy: It must not be gathered.
        sync_steps: The steps between two refreshes.
        decay: The share of itself that a refresh keeps.
        stored: Its ``weights`` from a checkpoint. Default: the policy's as they are.
    """

    def __init__(self, policy: Policy, sync_steps: int, decay: float, stored: Mapping[str, Tensor]) -> None:
        self.policy = policy
        self.sync_steps = sync_steps
        self.decay = decay
        self._trained = {f"policy.{name}": each for name, each in policy.named_parameters() if each.requires_grad}
        # bf16 would round an average's small steps away.
        self.weights = {
            name: each.detach().to(torch.float32 if decay else each.dtype, copy=True)
            for name, each in self._trained.items()
        }
        for name in stored.keys() & self.weights.keys():
            local(self.weights[name]).copy_(local(stored[name]))

    @torch.no_grad()
    def follow(self, before: int, after: int) -> None:
        """Take note of a rollout's updates, from one step to another."""
        if after // self.sync_steps > before // self.sync_steps:
            for name, weight in self._trained.items():
                own = local(self.weights[name])
                own.lerp_(local(weight).to(own.dtype), 1 - self.decay) if self.decay else own.copy_(local(weight))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this the policy has these weights. Its own wait in the room that its gradients take later."""
        own = {name: local(weight.detach()).clone() for name, weight in self._trained.items()}
        self._load(self.weights)
        try:
            yield
        finally:
            self._load(own)

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self._trained.items():
            local(weight).copy_(local(weights[name]))
        torch.clear_autocast_cache()
        self.policy.forget_trained_features()
