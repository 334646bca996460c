"""A validation or test split as named sets, each of which may have its own settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from mmrl.records.sample import Sample
from mmrl.rewards import Reward
from mmrl.rewards.scoring import RewardSet
from mmrl.training.sets import EvalSet, column
from mmrl.utils.errors import ConfigError, RecordError, require, suggestion

from .samples import evenly_spaced

_SCORING_KEYS = ("path", "rewards", "pass_reward", "group_by")


def is_named(source: Any) -> bool:
    """Whether a split is a dict of sets. A dict with a ``path`` describes one dataset."""
    return isinstance(source, Mapping) and not hasattr(source, "with_format") and "path" not in source


def parse_set(name: Any, entry: Any, keys: Sequence[str], group_by: str | None) -> tuple[Any, EvalSet, dict[str, Any]]:
    """A set's source, how it is scored, and those of the DataModule's options, ``keys``, that it sets for itself."""
    require(
        isinstance(name, str) and bool(name.strip()) and "/" not in name and name != "reward",
        f"{name!r} cannot name a set, which becomes part of a metric's name. Use text without a slash, such as mmmu.",
    )
    described = isinstance(entry, Mapping) and not hasattr(entry, "with_format")
    options = dict(entry) if described else {"path": entry}
    known = (*_SCORING_KEYS, *keys)
    for key in options:
        require(key in known, f"it has the key {key!r}.{suggestion(str(key), known)} It may have {', '.join(known)}.")
    source = options.pop("path", None)
    require(
        source is not None, f"it has no path. Write it as {{{name}: {{path: a.jsonl}}}}, or as {{{name}: a.jsonl}}."
    )
    rewards, pass_reward = options.pop("rewards", None), options.pop("pass_reward", None)
    require(rewards is not None or pass_reward is None, "it has a pass_reward, but no rewards of its own. List them.")
    group_by = options.pop("group_by", group_by)
    require(isinstance(group_by, str | None), f"group_by must be the name of one column, got {group_by!r}.")
    return source, EvalSet(name, None if rewards is None else _rewards(rewards, pass_reward), group_by), options


def _rewards(entries: Any, pass_reward: str | None) -> RewardSet:
    entries = entries if isinstance(entries, list | tuple) else [entries]
    return RewardSet([_build(each) if isinstance(each, Mapping) else each for each in entries], pass_reward)


def _build(entry: Mapping[str, Any]) -> Reward:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--reward", type=Reward)
    try:
        return parser.instantiate(parser.parse_object({"reward": dict(entry)})).reward
    except (ArgumentError, ValueError) as error:
        raise ConfigError(f"its reward {dict(entry)} cannot be built: {' '.join(str(error).split())}") from error


def missing_column(samples: Sequence[Sample], name: str) -> str | None:
    """If the records have no such column, a sentence that lists those they have."""
    seen: dict[str, None] = {}
    for index in evenly_spaced(len(samples), 200):
        try:
            columns = samples[index].columns
        except RecordError:
            continue
        if column(columns, name) is not None or name in columns:
            return None
        for key, value in columns.items():
            seen |= dict.fromkeys([f"{key}.{inner}" for inner in value] if isinstance(value, Mapping) else [str(key)])
    return f"no column {name!r}.{suggestion(name, seen)} They have {', '.join(seen)[:300] or 'none'}."
