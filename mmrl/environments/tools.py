"""The environment in which a model calls tools, and the tools that a user's functions make."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from transformers.utils import get_json_schema

from mmrl.environments.base import Chat, Environment, Observation, Tool, ToolError
from mmrl.environments.calls import calls_in
from mmrl.environments.content import as_observation
from mmrl.environments.jobs import awaited
from mmrl.environments.media import Media
from mmrl.records.episode import Call
from mmrl.utils.errors import ConfigError, MMRLError, brief

# They are the environment's faults, and say nothing of the call.
_OUTAGES = (ConnectionError, TimeoutError, MemoryError, MMRLError)
_LONGEST_ERROR = 500


class FunctionTool(Tool):
    """A plain or async function. As in TRL, its schema comes from its type hints and its docstring."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            self.schema = get_json_schema(function)
        except Exception as error:
            raise ConfigError(
                f"The tool {getattr(function, '__name__', function)} cannot be described ({brief(error)}). "
                "Give it type hints, and a docstring with an Args section."
            ) from error

    def __call__(self, arguments: dict[str, Any], media: Media) -> Any:
        return self.function(**arguments)


class ToolCalling(Environment):
    """Runs all the calls of each turn, in order. A turn that has none is the answer."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def reset(self, media: Media) -> Any:
        self.media = media

    def step(self, text: str) -> Observation | None:
        if not (calls := self._calls(text)):
            return None
        results = [self._run(call) for call in calls]
        pairs = zip(calls, results, strict=True)
        messages = [{"role": "tool", "name": call.name, "content": result.content} for call, result in pairs]
        reward, done = sum(each.reward for each in results), any(each.done for each in results)
        return Chat(messages, reward, done, results[-1].state, calls=calls)

    def _last_step(self, text: str) -> Observation | None:
        return Observation() if self._calls(text) else None

    def _calls(self, text: str) -> list[Call]:
        return calls_in(text, {name: tool.schema for name, tool in self.tools.items()}) if self.tools else []

    def _run(self, call: Call) -> Observation:
        try:
            if call.error or call.name not in self.tools:
                raise ToolError(call.error or f"There is no tool {call.name!r:.80}. Use {' or '.join(self.tools)}.")
            result = as_observation(awaited(self.tools[call.name](deepcopy(call.arguments), self.media)))
        except _OUTAGES:
            raise
        except Exception as error:
            call.error = str(error)[:_LONGEST_ERROR] or type(error).__name__
            return Observation({"error": call.error})
        call.region = None if result.region is None else tuple(map(float, result.region))
        return result
