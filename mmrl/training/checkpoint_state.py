"""Adapts a checkpoint's optimiser and parts to the config, which may have changed since."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from mmrl.records.part import Part
from mmrl.utils.errors import require

_NEW_RUN = "Put that back, or `mmrl export` the weights and start a new run from that folder."


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """How the optimiser was made, in plain values."""
    settings = {name: repr(value) for name, value in optimizer.defaults.items()}
    return {"kind": type(optimizer).__name__, "settings": settings}


def with_settings(optimizer: Optimizer, state: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """The stored state, with each setting that the config has changed since, which torch would overwrite.

    The others stay, since some optimisers keep state among them. ``before`` is what ``describe`` gave at saving.
    """
    now = describe(optimizer)
    kind = before.get("kind", now["kind"])
    require(kind == now["kind"], f"The checkpoint's optimiser is {kind}, and the config's is {now['kind']}. {_NEW_RUN}")
    stored, trained = ([len(g["params"]) for g in each] for each in (state["param_groups"], optimizer.param_groups))
    require(
        stored == trained,
        f"The checkpoint trained {sum(stored)} weight tensors and the config trains {sum(trained)}, so "
        f"--model.freeze_vision or --model.freeze_embeddings has changed. {_NEW_RUN}",
    )
    changed = [name for name, value in now["settings"].items() if before.get("settings", {}).get(name, value) != value]
    changed += ["initial_lr"] * ("lr" in changed)
    groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
    return {**state, "param_groups": [old | {name: new[name] for name in changed} for old, new in groups]}


def states_of(parts: Sequence[Part]) -> dict[str, Any]:
    """The state of each part that has one."""
    return {name: state for name, part in _named(parts) if (state := part.state_dict())}


def load_states(parts: Sequence[Part], states: dict[str, Any]) -> None:
    """Give each part its stored state. One that is new starts afresh."""
    for name, part in _named(parts):
        if name in states:
            part.load_state_dict(states[name])


def _named(parts: Sequence[Part]) -> Iterator[tuple[str, Part]]:
    kinds = [type(part).__name__ for part in parts]
    return ((f"{kinds[i]} {kinds[:i].count(kinds[i]) + 1}", part) for i, part in enumerate(parts))
