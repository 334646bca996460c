"""A method's options in plain values, and back again from a checkpoint, which is not trusted to name code."""

import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from mmrl.policy.origin import require_start, stored_origin
from mmrl.signals import Signal
from mmrl.signals.views import View
from mmrl.utils.arguments import KeepsArguments, path_of, plain
from mmrl.utils.errors import ConfigError, MMRLError, brief

_PARTS = (KeepsArguments, Optimizer, Signal, View)
# Arguments of mmrl's own classes through which they run other code, or reach another machine.
_REACHING = re.compile(r"(.*_)?(function|judge|url|engine_kwargs|model_name)")
_REWARDS = re.compile(r"(.*_)?rewards|tools|environment_factory")
_FILE_FUNCTION = re.compile(r".*\.py:.*", re.DOTALL)


def defaults_of(cls: type) -> dict[str, Any]:
    """Each option of a class with its default, through the ``**kwargs`` that it hands to its base classes."""
    found: dict[str, Any] = {}
    for owner in (each for each in cls.__mro__ if "__init__" in vars(each)):
        parameters = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for each in parameters:
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                found.setdefault(each.name, plain(each.default))
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return found


def class_to_load(asked: type, checkpoint: Mapping[str, Any]) -> type:
    """The class that wrote the checkpoint, if it is a kind of the one that was asked for."""
    stored = _imported(checkpoint["mmrl"].get("class", ""))
    return stored if isinstance(stored, type) and issubclass(stored, asked) else asked


def restore_options(
    cls: type, checkpoint: Mapping[str, Any], given: Mapping[str, Any], trust: bool | None
) -> tuple[dict[str, Any], str | None]:
    """The arguments that make the checkpoint's module again, and a message if some had to be left out.

    Args:
        cls: The class to make.
        checkpoint: As Lightning's dict.
        given: The caller's arguments, which come before the stored ones.
        trust: Whether options may import code and reach other machines. None asks, if there is a terminal.
    """
    stored = _stored_options(cls, checkpoint, given)
    unsaved = {name: found for name, value in stored.items() if (found := list(_unsaved(value)))}
    risky = {
        name: found for name, value in stored.items() if name not in unsaved and (found := list(_risks(name, value)))
    }
    if risky and (_ask(risky) if trust is None else trust):
        risky = {}
    options = {name: _built(value) for name, value in stored.items() if name not in unsaved | risky}
    if "rewards" in unsaved | risky:
        options.pop("pass_reward", None)
    notes = []
    if risky:
        notes += [
            f"{_listed(risky)} would import code or reach another machine. To allow it, pass trust_checkpoint=True."
        ]
    if unsaved:
        notes += [f"{_listed(unsaved)} could not be stored in a checkpoint."]
    advice = f"To run it with a Trainer, you may also give {' and '.join(unsaved | risky)} as arguments."
    message = " ".join(["load_from_checkpoint left options out:", *notes, advice]) if notes else None
    return options | dict(given), message


def _stored_options(cls: type, checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    # A file may hold containers that mmrl never writes, such as sets, in which a name of code would go unseen.
    defaults, stored = defaults_of(cls), {name: plain(each) for name, each in checkpoint["hyper_parameters"].items()}
    origin, writer = stored_origin(checkpoint), checkpoint["mmrl"].get("class", "").rpartition(".")[2]
    stored["model_name"] = origin["name"]
    if isinstance(stored.get("processor"), str):
        stored["processor"] = origin.get("processor")
    if "model_name" in given:
        stored.pop("revision", None)
    else:
        require_start(origin["name"], "This checkpoint", "load_from_checkpoint as model_name")
    stored.pop("trust_remote_code", None)
    if checkpoint["mmrl"]["format_version"] < 2:
        warnings.warn(
            "This checkpoint has format version 1, which holds only the model, its processor's settings and LoRA. The "
            "rewards, sampling and optimiser settings are the defaults, unless you give them: see its config.yaml.",
            stacklevel=1,
        )
    elif writer != cls.__name__:
        warnings.warn(
            f"{writer} wrote this checkpoint, so {cls.__name__} takes its model, rewards and sampling, but not its "
            "method's or optimiser's options.",
            stacklevel=1,
        )
        shared = defaults_of(next(each for each in reversed(cls.__mro__) if "model_name" in defaults_of(each)))
        stored = {name: value for name, value in stored.items() if name in shared}
    # A subclass may set an option itself, and so could not be given even its default.
    unset = {
        name for name in defaults.keys() - checkpoint["mmrl"].get("given", ()) if stored.get(name) == defaults[name]
    }
    return {name: value for name, value in stored.items() if name not in unset and name not in given}


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    )


def _unsaved(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.keys() == {"unsaved"}:
        yield str(value["unsaved"])
    for _, each in _items(value):
        yield from _unsaved(each)


def _path(value: Any) -> str | None:
    """The class or function that a value stands for, if any."""
    if isinstance(value, dict) and "init_args" in value:
        return value.get("class_path") or value.get("function_path")
    return None


def _risks(name: str, value: Any, within: bool = False) -> Iterator[str]:
    """What a stored argument would import, call or contact."""
    if path := _path(value):
        if not ("class_path" in value and _is_known_part(path)):
            yield path
        for key, each in dict(value["init_args"]).items():
            yield from _risks(key, each, within=True)
    elif within and value and (name == "teachers" or _REACHING.fullmatch(name)):
        yield str(value)
    elif isinstance(value, str):
        # Other than by a bare name, a reward is a user's code, and attention is a kernel from the Hub.
        names_code = _REWARDS.fullmatch(name) or name == "attn_implementation"
        # trust_remote_code would cover a teacher of the checkpoint's choice.
        if name == "teacher" or _FILE_FUNCTION.fullmatch(value) or (names_code and not value.isidentifier()):
            yield value
    else:
        for key, each in _items(value):
            yield from _risks(name, key, within)
            yield from _risks(name, each, within)


def _is_known_part(path: str) -> bool:
    """Whether it is a part, a reward, a sampler or an optimiser, of mmrl's or among those imported already."""
    if path.startswith("mmrl."):
        _resolve(path)
    found = _imported(path)
    return isinstance(found, type) and issubclass(found, _PARTS) and not hasattr(found, "load_from_checkpoint")


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return found if isinstance(found, type) and path_of(found) == path else None


def _resolve(path: str) -> Any:
    try:
        return _imported(path) or pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(
            f"The checkpoint names {path}, which cannot be imported ({brief(error)}). Put it on Python's path, or give "
            "load_from_checkpoint the option that holds it."
        ) from error


def _built(value: Any) -> Any:
    if not (path := _path(value)):
        if isinstance(value, dict):
            return {key: _built(each) for key, each in value.items()}
        return type(value)(map(_built, value)) if isinstance(value, list | tuple) else value
    maker, arguments = _resolve(path), {key: _built(each) for key, each in dict(value["init_args"]).items()}
    if "class_path" not in value or issubclass(maker, Optimizer):
        return partial(maker, **arguments) if arguments else maker
    try:
        return maker(**arguments)
    except (MMRLError, TypeError) as error:
        raise ConfigError(
            f"Cannot make the checkpoint's {path} ({brief(error)}). Give load_from_checkpoint the option that holds it."
        ) from error


def _listed(found: Mapping[str, list[str]]) -> str:
    return " and ".join(f"{name} ({', '.join(map(repr, items))})" for name, items in found.items())


def _ask(risky: Mapping[str, list[str]]) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    question = f"The checkpoint's {_listed(risky)} would import code or reach another machine. Allow it? [y/N] "
    return input(question).strip().lower() in ("y", "yes")
