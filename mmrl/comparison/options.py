"""The options that tell one experiment from another, and the names that they give."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Options = dict[str, Any]

_INCIDENTAL = re.compile(
    r"seed_everything|run_name|ckpt_path|weights_only|format_version|verbose|data\.num_workers"
    r"|trainer\.(default_root_dir|logger(\..*)?|enable_\w+|log_every_n_steps|profiler)"
)
_BOOKKEEPING = re.compile(r"Checkpoint$|ProgressBar$|Monitor$|^CompletionsTable$")
# A config of an earlier release lacks later options. They count as off, or else as these.
ADDED_DEFAULTS: Options = {
    "max_turns": 5,
    "max_observation_tokens": 8192,
    "max_observation_media": 8,
    "tool_timeout": 60.0,
    "prefill": True,
}
_LONGEST_VALUE = 60
_LONGEST_NAME = 100


def options_of(config: Mapping[str, Any]) -> Options:
    """Under the dotted names of the command line, without the seed and what only says where output goes."""
    trainer = dict(config.get("trainer") or {})
    given = trainer.get("callbacks") or []
    callbacks = given if isinstance(given, list) else [given]
    trainer["callbacks"] = [each for each in callbacks if not _BOOKKEEPING.search(str(_short(each)))]
    flat = (item for key, value in {**config, "trainer": trainer}.items() for item in _flatten(str(key), value))
    return {key: value for key, value in flat if not _INCIDENTAL.fullmatch(key)}


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        yield key, [_short(each) for each in value]
        seen: Counter[str] = Counter()
        for each in filter(_is_class, value):
            seen[name := _short(each)] += 1
            yield from _flatten(f"{key}.{name}{seen[name] if seen[name] > 1 else ''}", _arguments(each))
    elif _is_class(value):
        yield key, _short(value)
        yield from _flatten(key, _arguments(value))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}", inner)
    else:
        yield key, value


def _is_class(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _arguments(part: Mapping[str, Any]) -> Options:
    return {**(part.get("init_args") or {}), **(part.get("dict_kwargs") or {})}


def _short(value: Any) -> Any:
    """A built-in class goes by its name alone, which stays when its module moves."""
    return re.sub(r"^(mmrl|lightning|torch)\.(.*\.)?", "", str(value["class_path"])) if _is_class(value) else value


def _setting(options: Options, key: str) -> str | None:
    """An option's value in a form to compare, or None if it is off or at the default that it came with."""
    value = options.get(key)
    default = ADDED_DEFAULTS.get(key.rpartition(".")[2])
    is_off = (value is False or value == []) and not default and "kwargs." not in key  # there, the default may be true
    if value is None or is_off or value == default:
        return None
    return json.dumps(float(value) if type(value) is int else value, sort_keys=True, default=str)


def fingerprint(options: Options) -> frozenset[tuple[str, str]]:
    """Equal for runs of one experiment."""
    return frozenset((key, setting) for key in options if (setting := _setting(options, key)) is not None)


def differences(experiments: Sequence[Options]) -> list[Options]:
    """Of each experiment, the options in which they differ. Those that only one class has are not differences."""
    keys = dict.fromkeys(key for each in experiments for key in each)
    differing = [key for key in keys if len({_setting(each, key) for each in _peers(experiments, key)}) > 1]
    differing.sort(key=lambda key: key != "model")
    return [{key: each[key] for key in differing if key in each} for each in experiments]


def _peers(experiments: Sequence[Options], key: str) -> list[Options]:
    """Those that have the option, or the class that it belongs to."""
    having = [each for each in experiments if key in each]
    owner = key.rpartition(".")[0]
    while owner and not any(owner in each for each in having):
        owner = owner.rpartition(".")[0]
    return [each for each in experiments if any(each.get(owner) == other.get(owner) for other in having)]


def names_of(differing: Sequence[Options]) -> list[str]:
    """Names that would not fit in a table keep only enough options to tell them apart, the model's first."""
    names = list(map(describe, differing))
    if max(map(len, names)) <= _LONGEST_NAME:
        return names

    def kinds(keys: list[str]) -> int:
        return len({tuple(_setting(each, key) for key in keys) for each in differing})

    kept: list[str] = []
    keys = dict.fromkeys(key for each in differing for key in each)
    for key in sorted(keys, key=lambda key: (key != "model", "model." not in key, "data." not in key)):
        if kinds([*kept, key]) > kinds(kept):
            kept.append(key)
    short = [describe({key: each[key] for key in kept if key in each}) for each in differing]
    return [f"{own}, …" if own and own != name else own for own, name in zip(short, names, strict=True)]


def describe(options: Options) -> str:
    """Such as ``PEPO, learning_rate=1e-05``."""
    ends = Counter(key.rpartition(".")[2] for key in options)
    words = []
    for key, value in options.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str).replace('"', "")
        text = text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 3]}…{text[-_LONGEST_VALUE // 2 :]}"
        end = key.rpartition(".")[2]
        words.append(text if key == "model" else f"{end if ends[end] == 1 else key}={text}")
    return ", ".join(words)
