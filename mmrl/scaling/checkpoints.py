"""Checkpoints on disk. Whenever a job dies, the last one that it finished stays whole.

One rank, or DDP, writes a file. FSDP writes a folder: ``meta.pt`` has all but the sharded tensors, and names the
folder beside it that has those, in torch's distributed format.
"""

import pickle
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from mmrl.scaling.sharding import shard_like
from mmrl.utils.errors import ConfigError, MMRLError, brief, require
from mmrl.utils.files import atomic_write
from mmrl.utils.formats import check_format

_INDEX = "meta.pt"
_FIX = "Give RUN_FOLDER/checkpoints/last.ckpt."


class CheckpointFiles(TorchCheckpointIO):
    """Lets a strategy that does not shard replace a checkpoint in one step, and open one that FSDP wrote."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            _replace(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        return read_checkpoint(Path(path), weights_only=weights_only)


def _replace(path: Path, content: dict[str, Any]) -> None:
    with _writing(path), atomic_write(path, f"{path.name}.partial", fsync=True) as partial, partial.open("wb") as file:
        torch.save(content, file)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, dcp.CheckpointException) as error:  # torch turns a full disk into each of these
        raise MMRLError(
            f"Cannot write the checkpoint {path} ({brief(error)}). Any earlier one is whole. Make room for two "
            "checkpoints there, or change --trainer.default_root_dir."
        ) from error


def _slots(checkpoint: dict[str, Any]) -> dict[str, tuple[dict[Any, Any], Any]]:
    """Each place that may hold a sharded tensor, as a dict and a key, by the name that it has on disk."""
    slots = {f"weight/{name}": (checkpoint["state_dict"], name) for name in checkpoint["state_dict"]}
    for optimizer in checkpoint.get("optimizer_states", []):
        for number, state in optimizer["state"].items():
            slots |= {f"optimizer/{number}/{name}": (state, name) for name in state}
    return slots


def write_sharded(checkpoint: dict[str, Any], path: Path, strategy: Strategy) -> None:
    """Every rank writes its shards to a new folder. Only then does the index come to name it."""
    for optimizer in checkpoint.get("optimizer_states", []):
        optimizer["state"] = {number: dict(state) for number, state in optimizer["state"].items()}  # not the live ones
    shards = {}
    for name, (holder, key) in _slots(checkpoint).items():
        if isinstance(holder[key], DTensor):
            shards[name], holder[key] = holder[key], None
    folder = strategy.broadcast(f"shards-{uuid4().hex[:8]}")
    with _writing(path):
        dcp.save(shards, checkpoint_id=path / folder)
    if strategy.is_global_zero:
        _replace(path / _INDEX, {**checkpoint, "shards": folder})
        for old in path.glob("shards-*"):
            if old.name != folder:
                shutil.rmtree(old)
    strategy.barrier()


def read_checkpoint(
    path: Path,
    weights: Mapping[str, Tensor] | None = None,
    trained: Sequence[Tensor] | None = None,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """A checkpoint of either kind, as Lightning's dict.

    Args:
        path: The file or folder.
        weights: A model's state. Each weight comes sharded as it is here, and a rank reads only its part.
        trained: The optimiser's weights, whose state comes sharded likewise. If empty, that state is not read.
        weights_only: As for ``torch.load``.
    """
    checkpoint = read_index(path, weights_only)
    if trained is not None and not trained:
        checkpoint.pop("optimizer_states", None)
    folder = path / checkpoint.pop("shards") if "shards" in checkpoint else None
    try:
        stored: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata if folder else {}
        wanted = {}
        for name, (holder, key) in _slots(checkpoint).items():
            kind, owner = name.split("/")[:2]
            like = (weights or {}).get(owner) if kind == "weight" else _item(trained or [], int(owner))
            if name in stored:
                size, dtype = stored[name].size, stored[name].properties.dtype
                fits = like is not None and like.shape == size
                empty = torch.empty_like(like, dtype=dtype) if fits else torch.empty(size, dtype=dtype)  # type: ignore[arg-type]
                holder[key] = wanted[name] = empty
            elif like is not None and like.shape == getattr(holder[key], "shape", None):
                holder[key] = shard_like(holder[key], like)
        if wanted:
            dcp.load(wanted, checkpoint_id=folder, no_dist=True)
    except (OSError, dcp.CheckpointException) as error:
        raise ConfigError(
            f"Cannot read the shards of the checkpoint {path} ({brief(error)}). Every node must see the whole folder."
        ) from error
    return checkpoint


def _item(values: Sequence[Tensor], index: int) -> Tensor | None:
    return values[index] if index < len(values) else None


def read_index(path: Path, weights_only: bool | None = None) -> dict[str, Any]:
    """All that a checkpoint holds but its shards. Tensors are mapped, and not read until they are used."""
    require(path.exists(), f"The checkpoint {path} does not exist. {_FIX}")
    try:
        checkpoint = torch.load(path / _INDEX if path.is_dir() else path, "cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"The checkpoint {path} holds objects other than tensors and plain values, most likely from a callback's "
            "state_dict. If you trust it, pass --weights_only false."
        ) from error
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot read the checkpoint {path}: it is truncated, or is not one. {_FIX}") from error
    require(isinstance(checkpoint, dict) and "mmrl" in checkpoint, f"{path} was not written by mmrl. {_FIX}")
    check_format(checkpoint["mmrl"]["format_version"], "The checkpoint")
    return checkpoint
