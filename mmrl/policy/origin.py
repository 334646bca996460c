"""Follows ``model_name`` to a base model, and to the checkpoints and PEFT folders that change its weights."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from mmrl.scaling.checkpoints import is_checkpoint, read_index
from mmrl.utils.errors import ConfigError, brief, require

_MOST_CHANGES = 32


@dataclass
class Checkpoint:
    """An mmrl checkpoint, whose weights replace the model's or are merged into them."""

    path: Path
    weights_only: bool = True


@dataclass
class PeftFolder:
    """A PEFT adapter on disk or on the Hub, which is merged into the model."""

    name: str
    revision: str | None = None


@dataclass
class Origin:
    """Where a policy's config, processor and starting weights come from.

    Attributes:
        name: What the user gave, or a loaded model's own name.
        name_revision: The revision that the user gave with it.
        base: The folder or Hub id that has the config, and the weights before any change.
        revision: The base's revision.
        changes: Applied to those weights in order.
        model: A loaded model, in the place of all that.
        processor: A loaded processor, or a folder or Hub id. Default: the base's.
        sample: A few of each starting weight's values, once they have been read for a policy with LoRA.
    """

    name: str
    base: str
    name_revision: str | None = None
    revision: str | None = None
    changes: list[Checkpoint | PeftFolder] = field(default_factory=list)
    model: Any = None
    processor: Any = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    sample: Tensor | None = None

    @property
    def hub_options(self) -> dict[str, Any]:
        """For ``from_pretrained``. Left unset, ``trust_remote_code`` would ask at the terminal."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to find its model again."""
        named = self.processor is None or isinstance(self.processor, str)
        kept = ("name", "name_revision", "base", "revision", "processor_kwargs", "chat_template_kwargs", "sample")
        state = {key: getattr(self, key) for key in kept}
        return state | {
            "cwd": os.getcwd(),
            "processor": self.processor if named else None,
            "lacks_processor": not named,
            "was_loaded": self.model is not None,
        }


def find_origin(
    model: Any,
    *,
    revision: str | None = None,
    processor: Any = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> Origin:
    """The origin of a loaded model or of any ``model_name``. Settings add to those of a checkpoint."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        require(
            not (revision and os.path.exists(name)),
            f"revision has no effect on {name!r}, which is on disk and not on the Hub. Take --model.revision out.",
        )
        found = replace(_follow(name, revision), name=name, name_revision=revision)
    else:
        require(
            isinstance(model, PreTrainedModel) and not getattr(model, "peft_config", None),
            f"model_name is a {type(model).__name__}. Give a name, a path, or a transformers model with no adapters: "
            "for a PEFT model, its merge_and_unload().",
        )
        require(
            revision is None and attn_implementation is None,
            "revision and attn_implementation have no effect on a loaded model. Give them to its from_pretrained.",
        )
        found = Origin(model.name_or_path, model.name_or_path, model=model)
    if isinstance(processor, os.PathLike):
        processor = os.fspath(processor)
    if not (processor is None or isinstance(processor, str)):
        require(not processor_kwargs, "processor_kwargs has no effect on a loaded processor. Set them as you load it.")
        found.processor_kwargs = {}
    return replace(
        found,
        processor=found.processor if processor is None else processor,
        processor_kwargs=found.processor_kwargs | dict(processor_kwargs or {}),
        chat_template_kwargs=found.chat_template_kwargs | dict(chat_template_kwargs or {}),
        trust_remote_code=trust_remote_code,
        attn_implementation=attn_implementation,
    )


def _follow(name: str, revision: str | None, depth: int = 0) -> Origin:
    require(
        depth < _MOST_CHANGES,
        f"{name} names itself as the model that it was trained from, directly or not. It may have been written over.",
    )
    if is_checkpoint(Path(name)):
        return checkpoint_origin(Path(name), depth=depth)
    try:
        file = find_adapter_config_file(name, revision=revision)
    except Exception:  # reading its config will say what is wrong
        file = None
    return _peft_origin(name, revision, Path(file), depth) if file else Origin(name, name, revision=revision)


def stored_origin(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """``Origin.state`` of a checkpoint of any version. Its paths hold from any working folder."""
    options = checkpoint["hyper_parameters"]
    name = options["model_name"]
    state = {"name": name, "base": name, "processor_kwargs": options.get("processor_kwargs")}
    state |= checkpoint["mmrl"].get("origin", {})
    for key in ("name", "base", "processor"):
        there = Path(state.get("cwd", ""), state.get(key) or "")
        if state.get(key) and there.exists() and there.resolve() != Path(state[key]).resolve():
            state[key] = str(there)
    return state


def require_start(start: str, what: str, option: str) -> None:
    """Raise if a run started from a checkpoint that is no longer there."""
    require(
        os.path.exists(start) or not is_checkpoint(Path(start)),
        f"{what} was trained from {start}, which does not exist. If that has moved, give the new place to {option}.",
    )


def checkpoint_origin(path: Path, start: str | None = None, weights_only: bool = True, depth: int = 0) -> Origin:
    """The model that a checkpoint holds. ``start`` is the one that it was trained from, if that has moved."""
    checkpoint = read_index(path, weights_only)
    options, state = checkpoint["hyper_parameters"], stored_origin(checkpoint)
    if start:
        found = _follow(start, None, depth + 1)
    elif options.get("lora") and state["name"]:
        require_start(state["name"], str(path), "`mmrl export --model_name`")
        found = _follow(state["name"], state.get("name_revision"), depth + 1)
    else:
        found = Origin(state["base"], state["base"], revision=state.get("revision"))
    if not options.get("lora"):
        found.changes = []  # it has every weight
    if state.get("lacks_processor"):
        warnings.warn(
            f"{path} was trained with a processor that was loaded in Python, which a checkpoint does not hold. "
            f"Unless you give a processor, that of {found.base!r} stands in for it.",
            stacklevel=1,
        )
    return replace(
        found,
        name=str(path),
        changes=[*found.changes, Checkpoint(path, weights_only)],
        processor=found.processor if start and not options.get("processor") else state.get("processor"),
        processor_kwargs=dict(state["processor_kwargs"] or {}),
        chat_template_kwargs=dict(state.get("chat_template_kwargs") or {}),
    )


def _peft_origin(name: str, revision: str | None, file: Path, depth: int) -> Origin:
    try:
        config = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read {file} ({brief(error)}). Save the adapter again.") from error
    # PEFT imports whatever module a Megatron adapter names.
    require(
        config.get("peft_type") == "LORA" and not config.get("megatron_config"),
        f"{name!r} is a PEFT adapter, but not a LoRA one for a transformers model. Merge it with PEFT, and give that.",
    )
    base = config.get("base_model_name_or_path")
    require(isinstance(base, str) and bool(base), f"{file} names no model. Set its base_model_name_or_path.")
    found = _follow(str(base), config.get("revision"), depth + 1)
    return replace(found, changes=[*found.changes, PeftFolder(name, revision)])
