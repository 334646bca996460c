"""Shards a policy with FSDP2, and gathers it for a sampler."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer


@dataclass
class Sharding:
    """How a policy is spread over ranks.

    Attributes:
        mesh: Ranks along its last axis share one copy of the weights.
        device: This rank's device.
        compute_dtype: What weights are cast to as they are gathered, if not their own dtype.
        cpu_offload: Whether shards, gradients and the optimiser stay in host memory.
    """

    mesh: DeviceMesh
    device: torch.device
    compute_dtype: torch.dtype | None
    cpu_offload: bool

    def apply(self, policy: nn.Module, source: nn.Module | None) -> None:
        """Shard a policy that is on the meta device, and fill it from one that rank 0 alone has loaded.

        Each decoder layer is a unit. All else, the vision encoder included, is the root unit, which stays gathered
        for a whole pass. So ranks may run the vision encoder and the LM head any number of times, or not at all.
        A policy that trains nothing, as the reference, is held in its compute dtype.
        """
        if self.compute_dtype and not any(weight.requires_grad for weight in policy.parameters()):
            for weight in policy.parameters():  # and not the buffers, which hold rotary frequencies
                weight.data = weight.data.to(self.compute_dtype)
        options: dict[str, Any] = {
            "mesh": self.mesh,
            "mp_policy": MixedPrecisionPolicy(self.compute_dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy() if self.cpu_offload else OffloadPolicy(),
        }
        for module in policy.model.get_decoder().modules():  # type: ignore[union-attr,operator]
            if isinstance(module, GradientCheckpointingLayer):
                fully_shard(module, reshard_after_forward=True, **options)
                # Experts that are modules of their own get no gradient on a rank that sends them no token.
                if hasattr(module, "set_reduce_scatter_unused_params"):  # older torch lacks it
                    module.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        fully_shard(policy, reshard_after_forward=False, **options)
        policy.to_empty(device="cpu" if self.cpu_offload else self.device)
        with torch.no_grad():
            for name, weight in policy.named_parameters():
                whole = self._from_rank_0(None if source is None else source.get_parameter(name), weight)
                local(weight).copy_(local(shard_like(whole, weight)))
            for name, buffer in policy.named_buffers():
                owner, _, leaf = name.rpartition(".")
                whole = self._from_rank_0(None if source is None else source.get_buffer(name), buffer)
                setattr(policy.get_submodule(owner), leaf, whole)

    def _from_rank_0(self, values: Tensor | None, like: Tensor) -> Tensor:
        whole = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        if values is not None:
            whole.copy_(values)
        dist.broadcast(whole, src=0)
        return whole


def local(values: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return values.to_local() if isinstance(values, DTensor) else values


def whole(values: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask."""
    if not isinstance(values, DTensor):
        return values
    return values.to(values.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def shard_like(values: Tensor, like: Tensor) -> Tensor:
    """A tensor that every rank has whole, sharded as another is."""
    if not isinstance(like, DTensor):
        return values
    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None).to(like.device)


def layers_of(policy: nn.Module) -> list[FSDPModule]:
    """The units of a sharded policy apart from its root, in order."""
    return [module for module in policy.modules() if isinstance(module, FSDPModule) and module is not policy]


@contextmanager
def root_gathered(policy: nn.Module) -> Iterator[None]:
    """Hold all that is outside the decoder layers. At the end, every unit is sharded again."""
    with torch.no_grad():
        policy(lambda: None)  # FSDP takes the first unit that runs for the root
    try:
        yield
    finally:
        with torch.no_grad():
            # The next backward pass prefetches the unit that ran last, which must be the same one on every rank.
            policy(lambda: None)
        for unit in policy.modules():
            if isinstance(unit, FSDPModule):
                unit.set_reshard_after_forward(unit is not policy, recurse=False)
                unit.reshard()


@contextmanager
def gathered(policy: nn.Module) -> Iterator[None]:
    """Hold all the weights on every rank, so that each can run the model without collectives."""
    if not isinstance(policy, FSDPModule):
        yield
        return
    with root_gathered(policy):
        for layer in layers_of(policy):
            layer.set_reshard_after_forward(False, recurse=False)
            layer.unshard()
        yield
