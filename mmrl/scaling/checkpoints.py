"""Checkpoints on disk. Whenever a job dies, the last one that it finished stays whole.

One rank, or DDP, writes a file. FSDP writes a folder: ``meta.pt`` has all but the sharded tensors, and names the
folder beside it that has those, in torch's distributed format. Reading either runs no code from it, unless
``weights_only`` is false.
"""

import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from mmrl.scaling.ranks import Ranks
from mmrl.scaling.shard_reader import ShardReader
from mmrl.scaling.sharding import shard_like
from mmrl.utils.errors import ConfigError, MMRLError, brief, require
from mmrl.utils.files import atomic_write
from mmrl.utils.formats import CHECKPOINT_VERSION, check_format

_INDEX = "meta.pt"
_FIX = "Give RUN_FOLDER/checkpoints/last.ckpt."


class CheckpointFiles(TorchCheckpointIO):
    """Lets a strategy that does not shard replace a checkpoint in one step, and open one that FSDP wrote."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            _spare_start(Path(path), checkpoint)
            _replace(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path):
            # Left at None, Lightning would trust whatever comes over HTTP.
            return super().load_checkpoint(path, weights_only=weights_only is not False)
        return read_checkpoint(Path(path), weights_only=weights_only)


def use_checkpoint_files(strategy: Strategy, ranks: Ranks) -> None:
    """Put ``CheckpointFiles`` in the place of Lightning's default."""
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = CheckpointFiles()
    if isinstance(strategy, DDPStrategy):
        # Rank 0 alone writes. If it failed, the others would wait at a barrier and die with a traceback.
        strategy.save_checkpoint = ranks.together()(partial(type(strategy).save_checkpoint, strategy))  # type: ignore[method-assign]


def _spare_start(path: Path, checkpoint: dict[str, Any]) -> None:
    start = checkpoint.get("mmrl", {}).get("origin", {}).get("name")
    require(
        not start or Path(start).resolve() != path.resolve(),
        f"This run started from {path}, which it needs as its base or to resume. Save its checkpoints elsewhere.",
    )


def _replace(path: Path, content: dict[str, Any]) -> None:
    with _writing(path), atomic_write(path, f"{path.name}.partial", fsync=True) as new, new.open("wb") as file:
        torch.save(content, file)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, dcp.CheckpointException) as error:  # torch turns a full disk into each of these
        raise MMRLError(
            f"Cannot write the checkpoint {path} ({_cause(error)}). Any earlier one is whole. Make room on the disk "
            "for two checkpoints, or change --trainer.default_root_dir."
        ) from error


def _cause(error: BaseException) -> str:
    """The system's own error, where torch has wrapped it."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return brief(error.__context__ if isinstance(error.__context__, OSError) else error)


def _slots(checkpoint: dict[str, Any]) -> dict[str, tuple[dict[Any, Any], Any]]:
    """Each place that may hold a sharded tensor, as a dict and a key, by the name that it has on disk."""
    slots = {f"weight/{name}": (checkpoint["state_dict"], name) for name in checkpoint["state_dict"]}
    for optimizer in checkpoint.get("optimizer_states", []):
        for number, state in optimizer["state"].items():
            slots |= {f"optimizer/{number}/{name}": (state, name) for name in state}
    for key, prefix in (("teachers", "teacher"), ("critic", "critic")):
        for kind, weights in checkpoint["mmrl"].get(key, {}).items():
            slots |= {f"{prefix}/{name}/{kind}": (weights, name) for name in weights}
    return slots


def write_sharded(checkpoint: dict[str, Any], path: Path, strategy: Strategy) -> None:
    """Every rank writes its shards to a new folder. Only then does the index come to name it."""
    _spare_start(path, checkpoint)
    for optimizer in checkpoint.get("optimizer_states", []):
        optimizer["state"] = {number: dict(state) for number, state in optimizer["state"].items()}  # not the live ones
    shards = {}
    for name, (holder, key) in _slots(checkpoint).items():
        if isinstance(holder[key], DTensor):
            shards[name], holder[key] = holder[key], None
    folder = strategy.broadcast(f"shards-{uuid4().hex[:8]}")
    failure = None
    try:
        with _writing(path):
            dcp.save(shards, checkpoint_id=path / folder)  # if it fails on one rank, it raises on all
        if strategy.is_global_zero:
            _replace(path / _INDEX, {**checkpoint, "shards": folder})
    except MMRLError as error:
        failure = str(error)
    if strategy.is_global_zero:
        for each in path.glob("shards-*"):
            if (each.name == folder) == bool(failure):  # the new one if it failed, and otherwise the older ones
                shutil.rmtree(each, ignore_errors=True)
        with suppress(OSError):
            path.rmdir()  # empty if the first save failed
    if failure := strategy.broadcast(failure):
        raise MMRLError(failure)


def read_checkpoint(
    path: Path,
    weights: Mapping[str, Tensor] | None = None,
    trained: Sequence[Tensor] | None = None,
    weights_only: bool | None = None,
    map_location: Any = "cpu",
) -> dict[str, Any]:
    """A checkpoint of either kind, as Lightning's dict.

    Args:
        path: The file or folder.
        weights: A model's state. Each weight comes sharded as it is here, and a rank reads only its part.
        trained: The optimiser's weights, whose state comes sharded likewise. If empty, that state is not read,
            nor is a critic, or a teacher that follows the policy.
        weights_only: As for ``torch.load``, except that only False turns it off.
        map_location: As for ``torch.load``. It does not apply to shards.
    """
    checkpoint = read_index(path, weights_only, map_location)
    if trained is not None and not trained:
        checkpoint.pop("optimizer_states", None)
        checkpoint["mmrl"].pop("teachers", None)
        checkpoint["mmrl"].pop("critic", None)
    reader = _open_shards(path, checkpoint.pop("shards")) if "shards" in checkpoint else None
    stored, wanted = reader.tensors if reader else {}, {}
    for name, (holder, key) in _slots(checkpoint).items():
        kind, owner = name.split("/")[:2]
        like = _item(trained or [], int(owner)) if kind == "optimizer" else (weights or {}).get(owner)
        if name in stored:
            size, dtype = stored[name].size, stored[name].properties.dtype
            if like is not None and like.shape == size:
                holder[key] = wanted[name] = torch.empty_like(like, dtype=dtype)
            else:
                holder[key] = wanted[name] = torch.empty(size, dtype=dtype, device="cpu")
        elif like is not None and like.shape == getattr(holder[key], "shape", None):
            holder[key] = shard_like(holder[key], like)
        require(
            kind == "optimizer" or holder[key] is not None, f"The checkpoint {path} lacks the shards of {key}. {_FIX}"
        )
    if wanted:
        with _reading_shards(path):
            dcp.load(wanted, storage_reader=reader, no_dist=True)
    return checkpoint


def _open_shards(path: Path, name: str) -> ShardReader:
    with _reading_shards(path):
        require(Path(name).name == name != "..", f"{name} is outside the folder")
        return ShardReader(path / name)


@contextmanager
def _reading_shards(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads by itself
            yield
    except (Exception, dcp.CheckpointException) as error:  # a damaged pickle raises errors of any kind
        cause = "a shard holds more than a tensor" if _is_refused_shard(error) else _cause(error)
        raise ConfigError(
            f"Cannot read the shards of the checkpoint {path} ({cause}). "
            "Every node must see the whole folder, as mmrl wrote it."
        ) from error


def _is_refused_shard(error: BaseException) -> bool:
    """torch's own message for one advises loading it without limits."""
    return any(isinstance(each, pickle.UnpicklingError) for each, _ in getattr(error, "failures", {}).values())


def _item(values: Sequence[Tensor], index: int) -> Tensor | None:
    return values[index] if index < len(values) else None


def weights_dtype(path: Path, weights_only: bool | None = None) -> torch.dtype:
    """The dtype that a checkpoint's weights were trained in."""
    checkpoint = read_index(path, weights_only)
    if "shards" in checkpoint:
        shards = _open_shards(path, checkpoint["shards"]).tensors
        return next(each.properties.dtype for name, each in shards.items() if name.startswith("weight/"))
    return next(each.dtype for each in checkpoint["state_dict"].values() if each.is_floating_point())


def read_anywhere(source: Any, weights_only: bool | None, map_location: Any) -> dict[str, Any]:
    """A checkpoint without its optimiser's shards, from a path, a URL or an open file."""
    if not isinstance(source, str | os.PathLike):
        checkpoint = torch.load(source, map_location, weights_only=weights_only is not False)
    elif "://" in str(source):
        checkpoint = CheckpointFiles().load_checkpoint(source, weights_only=weights_only)
    else:
        return read_checkpoint(Path(source), None, [], weights_only, map_location)
    check_checkpoint(checkpoint, "This checkpoint")
    return checkpoint


def check_checkpoint(checkpoint: Any, name: object) -> None:
    """Reject what another program or a later release wrote."""
    require(isinstance(checkpoint, dict) and "mmrl" in checkpoint, f"{name} was not written by mmrl. {_FIX}")
    check_format(checkpoint["mmrl"]["format_version"], "The checkpoint", CHECKPOINT_VERSION)


def is_checkpoint(path: Path) -> bool:
    """Whether a model's name stands for a checkpoint of either kind, and not for a model's folder or a Hub id."""
    return os.path.isfile(path) or os.path.isfile(path / _INDEX) or path.suffix == ".ckpt"


def read_index(path: Path, weights_only: bool | None = None, map_location: Any = "cpu") -> dict[str, Any]:
    """All that a checkpoint holds but its shards. Tensors are mapped, and not read until they are used."""
    require(path.exists(), f"The checkpoint {path} does not exist. {_FIX}")
    file = path / _INDEX if path.is_dir() else path
    try:
        # Left at None, an environment variable could turn torch's check off.
        checkpoint = torch.load(file, map_location, weights_only=weights_only is not False, mmap=True)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"The checkpoint {path} holds objects other than tensors and plain values, most likely from a callback's "
            "state_dict. If you trust it, pass --weights_only false to resume or export it."
        ) from error
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot read the checkpoint {path}: it is truncated, or is not one. {_FIX}") from error
    check_checkpoint(checkpoint, path)
    if "shards" in checkpoint:
        _open_shards(path, checkpoint["shards"])  # so that a fault shows before any model has loaded
    return checkpoint
