"""The public names, commands and flags, with their arguments. Run as a script, it prints them as ``surface.json``."""

import argparse
import inspect
import json
from importlib import import_module
from unittest.mock import patch

from jsonargparse._parameter_resolvers import get_signature_parameters

from mmrl.cli.help import COMMANDS, TOOLS
from mmrl.cli.recipes import recipes
from mmrl.cli.trainer import TrainerCLI

PACKAGES = ["callbacks", "credit", "datamodules", "objectives", "rewards", "samplers", "signals", "sources"]
PACKAGES += ["distillation", "environments", "preference", "teachers"]
# What the pages describe beyond constructors. Each is pinned on the class that brings it in.
MEMBERS = {
    "mmrl.TokenCallback": "needs live needs_progress on_after_credit loss_term",
    "mmrl.Rollouts": "log groups lengths",
    "mmrl.credit.TokenCredit": "needs needs_progress __call__ check state_dict load_state_dict",
    "mmrl.objectives.Objective": "__call__",
    "mmrl.rewards.Reward": "judges_answer score",
    "mmrl.samplers.Sampler": "__call__",
    "mmrl.signals.Signal": "__call__",
}


def arguments(thing):
    """Each as "place, need". The place is a position or "keyword". Defaults' values may change, so are left out."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # a constant, or a class with a built-in constructor
        return {}
    found = {}
    for index, each in enumerate(parameters):
        if each.kind == each.VAR_POSITIONAL:
            found["*"] = f"{index}, optional"
        elif each.kind != each.VAR_KEYWORD:
            place = "keyword" if each.kind == each.KEYWORD_ONLY else index
            found[each.name] = f"{place}, {_need(each.default is each.empty)}"
        elif inspect.isclass(thing):  # those that it hands on to its base class, as a config sees them
            for name, default in ((p.name, p.default) for p in get_signature_parameters(thing)):
                found.setdefault(name, f"keyword, {_need(default is each.empty)}")
    return {name: state for name, state in found.items() if not name.startswith("_")}


def _need(required):
    return "required" if required else "optional"


def _names():
    found = {}
    for module in map(import_module, ["mmrl", *(f"mmrl.{name}" for name in PACKAGES)]):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for module in map(import_module, ["mmrl.advantages", "mmrl.bonuses"]):
        classes = {name: kind for name, kind in inspect.getmembers(module, inspect.isclass) if name[0] != "_"}
        found |= {f"{module.__name__}.{n}": kind for n, kind in classes.items() if kind.__module__ == module.__name__}
    for owner, members in MEMBERS.items():
        kind = found.get(owner)
        found |= {f"{owner}.{name}": getattr(kind, name) for name in members.split() if hasattr(kind, name)}
    return found


class _Built(Exception):
    """Carries a parser out of the command that was about to use it."""


def _parser_of(start):
    def stop(parser, *_, **__):
        raise _Built(parser)

    with patch.object(argparse.ArgumentParser, "parse_known_args", stop), patch.object(TrainerCLI, "parse_arguments"):
        TrainerCLI.parse_arguments.side_effect = stop
        try:
            start()
        except _Built as built:
            return built.args[0]
    raise AssertionError("The command parsed nothing.")


def flags(parser):
    """As ``arguments``, with an entry for each choice too. The trainer's options are Lightning's to keep."""
    found = {}
    for index, action in enumerate(parser._get_positional_actions()):
        found[action.dest] = f"{index}, {_need(action.required and action.nargs not in ('?', '*'))}"
    for action in parser._get_optional_actions():
        for flag in (flag for flag in action.option_strings if not flag.startswith("--trainer.")):
            found[flag] = f"keyword, {_need(action.required)}"
            found |= {f"{flag} {choice}": "keyword, optional" for choice in action.choices or ()}
    return found


def _commands():
    parsers = {}
    for name in COMMANDS.keys() - TOOLS:
        parsers[name] = _parser_of(lambda name=name: TrainerCLI(name, []))._subcommands_action.choices[name]
    for tool in TOOLS:
        parsers[tool] = _parser_of(lambda tool=tool: import_module(f"mmrl.cli.{tool}").run(["word"]))
    return {f"mmrl {command}": flags(parsers[command]) for command in COMMANDS}


def surface():
    named = {name: arguments(thing) for name, thing in _names().items()}
    return named | _commands() | {f"--config {name}": {} for name in recipes()}


def breaks(before, now):
    """What a caller who relied on ``before`` would trip over."""
    found = [f"{name} is gone" for name in before if name not in now]
    for name in (name for name in before if name in now):
        found += [f"{name}: {argument} is gone" for argument in before[name] if argument not in now[name]]
        for argument, state in now[name].items():
            place, need = state.split(", ")
            old_place, old_need = before[name].get(argument, "keyword, optional").split(", ")
            if old_place not in ("keyword", place):
                found.append(f"{name}: {argument} has moved")
            if (old_need, need) == ("optional", "required"):
                found.append(f"{name}: {argument} is now required")
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
