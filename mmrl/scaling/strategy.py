"""The Lightning strategy behind ``--trainer.strategy fsdp``."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from mmrl.scaling.checkpoints import read_checkpoint, write_sharded
from mmrl.scaling.sharding import Sharding
from mmrl.utils.errors import require


def timeout_of(strategy: Strategy) -> timedelta | None:
    """How long its ranks wait for each other. A new process group does not inherit that from the first."""
    return getattr(strategy, "_timeout", None)


def shard_mesh(device_type: str, shard_size: int, timeout: timedelta | None) -> DeviceMesh:
    """All ranks, in rows that each share one copy. ``init_device_mesh`` would give its groups torch's own timeout."""
    grid = torch.arange(dist.get_world_size()).view(-1, shard_size)
    if len(grid) == 1:
        return DeviceMesh.from_group(dist.group.WORLD, device_type, mesh_dim_names=("shard",))  # type: ignore[arg-type]
    groups: Any = [dist.new_subgroups_by_enumeration(axis.tolist(), timeout)[0] for axis in (grid.T, grid)]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("copy", "shard"))


class FSDP(ModelParallelStrategy):
    """FSDP2: the weights, gradients and optimiser of the policy, and the reference's weights, are spread over ranks.

    Args:
        shard_size: How many ranks share one copy. Default: those of a node, so that only gradients cross the network.
            Set it to the number of all ranks for a model that one node cannot hold.
        cpu_offload: Keep the shards, their gradients and the optimiser in host memory. Slower, and far smaller.
        timeout_minutes: How long a rank waits for the slowest, whose sampling and rewards may take long.
    """

    def __init__(self, shard_size: int | None = None, cpu_offload: bool = False, timeout_minutes: float = 120) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timedelta(minutes=timeout_minutes))
        self.shard_size = shard_size
        self.cpu_offload = cpu_offload

    def setup_environment(self) -> None:
        count = self.num_nodes * self.num_processes
        size = self.shard_size = self.num_processes if self.shard_size is None else self.shard_size
        require(size >= 1 and count % size == 0, f"shard_size must divide the number of ranks, {count}; got {size}.")
        require(
            not self.cpu_offload or self.root_device.type != "cpu",
            "cpu_offload has no effect on the CPU. Take it out of --trainer.strategy.",
        )
        self._data_parallel_size = count
        super().setup_environment()
        self._shard_mesh = shard_mesh(self.root_device.type, size, self._timeout)

    @property
    def sharding(self) -> Sharding:
        """What the module applies to its models as it loads them."""
        mixed = self.precision_plugin.precision == "bf16-mixed"
        return Sharding(self._shard_mesh, self.root_device, torch.bfloat16 if mixed else None, self.cpu_offload)

    def model_to_device(self) -> None:
        """The weights are in place once they are sharded, which with offload is not on the device."""
        assert self.lightning_module is not None
        self.lightning_module._device = self.root_device

    # Checkpoints hold the same keys as those of one rank, with sharded tensors for whole ones. So Lightning's plain
    # ways to take and restore them serve, and either kind opens under any strategy.

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        Strategy.load_model_state_dict(self, checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        write_sharded(checkpoint, Path(self.broadcast(filepath)), self)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        weights = [weight for optimizer in self.optimizers for g in optimizer.param_groups for weight in g["params"]]
        return read_checkpoint(Path(checkpoint_path), self.lightning_module.state_dict(), weights, weights_only)
