"""Makes each episode's environment, from the options ``tools`` and ``environment_factory``."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any, Self

from mmrl.environments.base import Environment, Tool
from mmrl.environments.crop import CropImage
from mmrl.environments.frames import SampleFrames
from mmrl.environments.peers import DeepEyesEnvironment, TRLEnvironment, VerlTool, methods_of, verl_tools
from mmrl.environments.tools import FunctionTool, ToolCalling
from mmrl.policy.conversation import Schema
from mmrl.rewards import EnvironmentReward, FunctionReward
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, brief, require, suggestion

_BUILT_IN: dict[str, Callable[[], Tool]] = {"CropImage": CropImage, "SampleFrames": SampleFrames}


class Environments:
    """One environment of each kind is made at once, to see what it is.

    Attributes:
        schemas: The tools of each, by its name. None is for the records that name no environment.
        are_trl: Whether any is one of TRL's.
        have_reward: Whether any of those has ``get_reward``.
    """

    def __init__(self, tools: Sequence[Any], factory: Any) -> None:
        self.tools = [tool for entry in tools for tool in _as_tools(entry)]
        given = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        self.factories = {name: _as_factory(each) for name, each in given.items()}
        self.schemas: dict[str | None, list[Schema]] = {None: [tool.schema for tool in self.tools]}
        self.are_trl = self.have_reward = False
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        self._used: list[tuple[str | None, Any]] = []
        for name, make in self.factories.items():
            self._probe(name, make)
        for schemas in self.schemas.values():
            for name, count in Counter(each["function"]["name"] for each in schemas).items():
                require(count == 1, f"Two tools are named {name!r}. Give one of them another name.")

    def _probe(self, name: str | None, make: Callable[[], Any]) -> None:
        try:
            instance = make()
        except Exception as error:
            raise ConfigError(
                f"The environment_factory failed with {brief(error)}. It must make an environment from no arguments."
            ) from error
        kind = type(instance).__name__
        require(hasattr(instance, "reset"), f"{kind} is no environment. Give it `reset`, or subclass Environment.")
        if isinstance(instance, Environment) or _is_deep_eyes(instance):
            require(
                not self.tools, f"{kind} reads each turn itself, so no tool would be called. Take --model.tools out."
            )
            self.schemas[name] = []
        else:
            self.are_trl, self.have_reward = True, self.have_reward or hasattr(instance, "get_reward")
            self.schemas[name] = [tool.schema for tool in (*self.tools, *methods_of(instance))]
            self._idle[name].append(instance)

    def make(self, name: str | None, offered: Sequence[Schema]) -> Environment:
        """For a record with this environment, and these of its tools."""
        names = {each["function"]["name"] for each in offered}
        if name not in self.factories:
            return ToolCalling([tool for tool in self.tools if tool.name in names])
        try:
            instance = self._idle[name].pop()
        except IndexError:
            instance = self.factories[name]()
        if isinstance(instance, Environment):
            return instance
        if _is_deep_eyes(instance):
            return DeepEyesEnvironment(instance)
        return TRLEnvironment(instance, [tool for tool in (*self.tools, *methods_of(instance)) if tool.name in names])

    def keep(self, name: str | None, environment: Environment) -> None:
        """TRL makes an environment once, and resets it often."""
        if isinstance(environment, TRLEnvironment):
            self._used.append((name, environment.instance))

    def apart(self) -> Self:
        """The same, with instances of its own."""
        other = copy(self)
        other._idle, other._used = defaultdict(list), []
        return other

    def recycle(self) -> None:
        """The rewards have read those that were kept, so they may serve again."""
        while self._used:
            name, instance = self._used.pop()
            self._idle[name].append(instance)


def rewards_with(environments: Environments | None, given: Sequence[Any] | None, pass_reward: str | None) -> RewardSet:
    """As in TRL: an environment's ``get_reward`` is one more reward, and reward functions get the environments."""
    own = bool(environments and environments.have_reward)
    rewards = list(["ExactAnswer"] * (not own) if given is None else given)
    if own and not any(each == "EnvironmentReward" or isinstance(each, EnvironmentReward) for each in rewards):
        rewards.append(EnvironmentReward())
    if environments and environments.are_trl:  # they cannot go to a subprocess
        rewards = [
            FunctionReward(each, timeout=0) if isinstance(each, str) and ":" in each else each for each in rewards
        ]
    found = RewardSet(rewards, pass_reward)
    for reward in found.rewards.values():
        require(
            bool(environments) or not reward._needs_episodes,
            f"{type(reward).__name__} scores what tools did, and there are none. Set --model.tools.",
        )
    return found


def _is_deep_eyes(instance: Any) -> bool:
    parameters = inspect.signature(instance.reset).parameters
    by_base = any(cls.__name__ == "ToolBase" for cls in type(instance).__mro__)
    return hasattr(instance, "execute") and (by_base or "raw_prompt" in parameters)


def _as_factory(given: Any) -> Callable[[], Any]:
    if isinstance(given, Environment):
        return partial(deepcopy, given)
    require(isinstance(given, str) or callable(given), f"{given!r:.60} makes no environment. Give file.py:Class.")
    made: Any = UserFunction(given, "environment", "--model.environment_factory").load()[0]
    is_registered = all(hasattr(made, each) for each in ("create", "name", "execute"))  # as DeepEyes' are
    return partial(made.create, made.name) if is_registered else made


def _as_tools(entry: Any) -> list[Tool]:
    if isinstance(entry, str) and entry.endswith((".yaml", ".yml")):
        return verl_tools(entry)
    if isinstance(entry, str) and ":" in entry:
        entry = UserFunction(entry, "tool", "--model.tools").load()[0]
    elif isinstance(entry, str):
        require(
            entry in _BUILT_IN,
            f"There is no tool named {entry!r}.{suggestion(entry, _BUILT_IN)} Use {', '.join(_BUILT_IN)}, "
            "file.py:function, or one of verl's tool config files.",
        )
        entry = _BUILT_IN[entry]
    if isinstance(entry, type):
        require(issubclass(entry, Tool), f"{entry.__name__} is a class. List one of verl's in a tool config file.")
        entry = entry()
    if all(hasattr(entry, each) for each in ("create", "execute", "release", "tool_schema")):
        return [VerlTool(entry)]
    return [entry if isinstance(entry, Tool) else FunctionTool(entry)]
