"""One episode while it is under way."""

from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmrl.environments.base import Chat, Environment, Markup, Observation
from mmrl.environments.content import Content
from mmrl.environments.jobs import Job
from mmrl.environments.media import workers
from mmrl.policy.conversation import Conversation
from mmrl.records.episode import End, Episode
from mmrl.records.insert import Insert, Tail
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.records.sample import Message
from mmrl.samplers.turns import Start, Turn
from mmrl.utils.decoding import decode
from mmrl.utils.errors import ConfigError, brief


@dataclass
class Rules:
    """What the episodes of a batch have in common."""

    conversation: Conversation
    sampling: Sampling
    max_turns: int
    timeout: float
    eos_ids: list[int]
    context_length: float


class Play:
    """It keeps the episode's limits. An observation is added whole, ids and pixels, or not at all.

    Attributes:
        fault: Why the environment failed, if it did.
    """

    def __init__(self, prompt: Prompt, rules: Rules) -> None:
        self.prompt = prompt
        self.rules = rules
        self.environment: Environment | None = None
        self.episode = Episode()
        self.sampled = Turn([], [], [])
        self.inserts: list[Insert] = []
        self.fault: str | None = None

    def start(self, *more: Insert) -> Start:
        """Of its next turn."""
        inserts, used = [*self.inserts, *more], len(self.sampled.ids)
        room = self.rules.context_length - len(self.prompt) - sum(len(each.context) for each in inserts)
        return Start(list(self.sampled.ids), inserts, int(min(self.rules.sampling.max_new_tokens, room)) - used)

    def take(self, turn: Turn) -> Job | None:
        """Add a turn, and have the environment answer it, unless it was cut off."""
        sampled, episode, environment = self.sampled, self.episode, self.environment
        episode.last_turn_start = len(sampled.ids)
        entropy = None if sampled.entropy is None or turn.entropy is None else sampled.entropy + turn.entropy
        self.sampled = Turn(sampled.ids + turn.ids, sampled.logp + turn.logp, entropy)
        text = decode(self.rules.conversation.adapter.tokenizer, turn.ids)
        episode.turns.append(text)
        episode.messages.append({"role": "assistant", "content": text})
        episode.step_rewards.append(0.0)
        if self.fault or environment is None or turn.ids[-1] not in self.rules.eos_ids:
            episode.end = "tokens"
            return None
        if len(episode.turns) == self.rules.max_turns:
            return Job(lambda: environment._last_step(text), self.rules.timeout, lambda found: (_checked(found), None))
        return Job(lambda: environment.step(text), self.rules.timeout, self._with_insert)

    def _with_insert(self, found: Any) -> tuple[Observation | None, tuple[Insert, list[Message]] | None]:
        observation = _checked(found)
        shown = observation is not None and not observation.done
        return observation, workers().submit(self._prepared, observation).result() if shown else None

    def _prepared(self, observation: Any) -> tuple[Insert, list[Message]]:
        conversation = self.rules.conversation
        content = Content(self.prompt.readers, self.rules.sampling.observation_tokens)
        messages = [{**each, "content": content.parts(each["content"])} for each in observation.messages()]
        if isinstance(observation, Markup):
            insert = conversation.markup(observation.content[0], content.images, self.prompt)
        else:
            insert = conversation.observation(messages, content.images, content.clips, self.prompt)
        return replace(insert, at=len(self.sampled.ids), state=observation.state), messages

    def see(self, job: Job) -> Start | None:
        """Take in the environment's answer. Gives the start of the next turn, if there is one."""
        episode = self.episode
        observation, shown = self.result(job) or (None, None)
        if observation is None:
            return None
        episode.step_rewards[-1] = observation.reward
        calls = observation.calls if isinstance(observation, Chat) else []
        episode.calls += [replace(call, turn=len(episode.turns) - 1) for call in calls]
        if shown is None:
            episode.end = "answered" if observation.done else "turns"
            return None
        insert, messages = shown
        if end := self.over_limit(insert):
            episode.end = end
            return None
        if calls:
            made = [
                {"type": "function", "function": {"name": c.name, "arguments": deepcopy(c.arguments)}} for c in calls
            ]
            episode.messages[-1] |= {"tool_calls": made}
        episode.messages += [{**each, "content": _plain(each["content"])} for each in messages]
        episode.media += len(insert.context.media)
        self.inserts.append(insert)
        return self.start()

    def over_limit(self, insert: Insert) -> End | None:
        """The limit that this observation would break."""
        sampling, contexts = self.rules.sampling, [each.context for each in (*self.inserts, insert)]
        if sum(len(each.media) for each in contexts) > sampling.observation_media:
            return "media"
        return (
            "tokens" if sum(map(len, contexts)) > sampling.observation_tokens or self.start(insert).tokens < 1 else None
        )

    def result(self, job: Job) -> Any:
        """The job's, or None after a fault. A wrong config is no fault, and stops the run."""
        try:
            return job.result()
        except Exception as error:
            if isinstance(error, ConfigError):
                raise
            self.fault = self.fault or brief(error)
        return None

    def finished(self) -> Episode:
        """With its transcript, and how it ended."""
        tail = Tail.of(self.prompt, torch.tensor(self.sampled.ids), self.inserts)
        first = int(tail.places[0])
        self.episode.transcript = self.rules.conversation.adapter.tokenizer.decode(tail.ids[first:].tolist())
        self.episode.end = "fault" if self.fault else self.episode.end
        return self.episode


def _checked(found: Any) -> Observation | None:
    """Bare content stands for an observation of it."""
    if found is None:
        return None
    observation = copy(found) if isinstance(found, Observation) else Observation(found)
    if not abs(reward := float(observation.reward)) < float("inf"):
        raise ValueError(f"an observation's reward is {reward}")
    state = None if observation.state is None else str(observation.state)
    observation.reward, observation.done, observation.state = reward, bool(observation.done), state
    return observation


def _plain(parts: list[dict[str, str]]) -> Any:
    """Text alone is a string, as in TRL."""
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
