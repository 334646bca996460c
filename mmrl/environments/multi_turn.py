"""Samples whole episodes: a turn, the environment's answer, and the next turn."""

import math
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from itertools import islice
from typing import Any

import torch

from mmrl.environments.content import Content
from mmrl.environments.factory import Environments
from mmrl.environments.jobs import Job, awaited, wait_for_any
from mmrl.environments.media import Media, workers
from mmrl.environments.play import Play, Rules
from mmrl.policy.adapters import FamilyAdapter
from mmrl.policy.conversation import Conversation
from mmrl.policy.policy import Policy
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.base import Sampler
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turns
from mmrl.utils.errors import MMRLError, require

# A batch waits this many seconds in all for tools that have had a round of decoding to finish. So with quick tools
# every run decodes the same rows together, and rounds alike. Slow tools soon use it up, and then nothing waits.
_PATIENCE = 2.0
# An environment that has failed in all episodes of so many batches and prompts is broken, and not unlucky.
_BATCHES, _PROMPTS = 8, 16


class MultiTurn:
    """Takes the sampler's place wherever the module samples.

    Args:
        environments: Makes one for each episode.
        conversation: The model's.
        max_turns: The most turns of the model in an episode.
        timeout: The seconds that an environment has for each step.
    """

    def __init__(self, environments: Environments, conversation: Conversation, max_turns: int, timeout: float) -> None:
        adapter = conversation.adapter
        require(
            isinstance(adapter, FamilyAdapter),
            f"Tools need an adapter, and there is none for {adapter.config.model_type} models. Use another model.",
        )
        self.environments = environments
        self.conversation = conversation
        self.max_turns = max_turns
        self.timeout = timeout
        self._warned = self._has_worked = False
        self._batches = self._prompts = 0

    @torch.no_grad()
    def __call__(self, sampler: Sampler, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Rollouts:
        if not prompts:
            return sampler(policy, prompts, sampling)
        ends, context = policy.vocabulary.eos_ids.tolist(), policy.adapter.context_length or math.inf
        rules = Rules(self.conversation, sampling, self.max_turns, self.timeout, ends, context)
        groups = [[Play(prompt, rules) for _ in range(sampling.group_size)] for prompt in prompts]
        plays = [play for group in groups for play in group]
        try:
            self._reset(groups)
            prompts, waiting = [group[0].prompt for group in groups], iter(plays)
            for count, turns in sampler.turns(policy, prompts, sampling):
                rules.context_length = min(context, turns.context_length or math.inf)
                _play(turns, list(islice(waiting, count * sampling.group_size)))
        finally:
            self._close(plays)
        self._report_faults(plays, len(prompts))
        episodes = [play.finished() for play in plays]
        return rollouts_of(
            policy,
            prompts,
            sampling,
            [play.sampled for play in plays],
            truncated=torch.tensor([episode.end != "answered" for episode in episodes]),
            inserts=[tuple(play.inserts) for play in plays],
            episodes=episodes,
        )

    def _report_faults(self, plays: list[Play], prompts: int) -> None:
        self._has_worked |= not all(play.fault for play in plays)
        self._batches, self._prompts = self._batches + 1, self._prompts + prompts
        if not self._has_worked and self._batches >= _BATCHES and self._prompts >= _PROMPTS:
            raise MMRLError(
                f"The environment has failed in every episode of the first {self._prompts} prompts, such as "
                f"{plays[0].prompt.sample.where} ({plays[0].fault}). Fix it, or if it is only slow, raise "
                "--model.tool_timeout."
            )
        if (faulty := next((play for play in plays if play.fault), None)) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{faulty.prompt.sample.where}: the environment failed ({faulty.fault}). Such an episode has no "
                "reward, and leaves its group. episode_end/fault has their share.",
                stacklevel=1,
            )

    def _reset(self, groups: list[list[Play]]) -> None:
        jobs = []
        for group in groups:
            media = Media(group[0].prompt, self.conversation.adapter.cell)
            then = partial(self._opening, group[0].prompt, group[0].rules.sampling)
            jobs.append([Job(partial(self._begin, play, media._for_episode()), self.timeout, then) for play in group])
        for group, own in zip(groups, jobs, strict=True):
            openings = [play.result(job) for play, job in zip(group, own, strict=True)]
            if any(openings):
                # The group still shares its prompt, up to the end of the last message's text.
                head, plain = self.conversation.opening(group[0].prompt, [], [], [])
                for play, opening in zip(group, openings, strict=True):
                    play.prompt = head
                    if opening and (limit := play.over_limit(opening)):
                        play.fault, opening = f"what its reset gave is over the limit on {limit}", None
                    play.inserts.append(opening or plain)

    def _begin(self, play: Play, media: Media) -> Any:
        sample, conversation = media.sample, self.conversation
        play.environment = self.environments.make(conversation.environment_of(sample), conversation.tools_of(sample))
        return play.environment.reset(media)

    def _opening(self, prompt: Prompt, sampling: Sampling, given: Any) -> Insert | None:
        if given is None or given in ("", []):
            return None
        content = Content(prompt.readers, sampling.observation_tokens)
        parts = content.parts(given)
        return workers().submit(self.conversation.opening, prompt, parts, content.images, content.clips).result()[1]

    def _close(self, plays: list[Play]) -> None:
        def close(environment: Any, failed: bool) -> float | None:
            try:
                reward = None if failed else awaited(environment._reward())
                return None if reward is None else float(reward)
            finally:
                awaited(environment.close())

        jobs = [
            (p, p.environment, Job(partial(close, p.environment, bool(p.fault)), self.timeout))
            for p in plays
            if p.environment is not None
        ]
        for play, environment, job in jobs:
            play.episode.reward = play.result(job)
            play.episode.environment = getattr(environment, "instance", environment)
            if not play.fault:
                self.environments.keep(self.conversation.environment_of(play.prompt.sample), environment)


def _play(turns: Turns, plays: list[Play]) -> None:
    turns.start({number: play.start() for number, play in enumerate(plays)})
    jobs: dict[int, Job] = {}
    patience = _PATIENCE
    while turns.busy or jobs:
        due = dict(jobs)
        for number, turn in (turns.advance() if turns.busy else {}).items():
            if job := plays[number].take(turn):
                jobs[number] = job
            else:
                turns.end(number)
        due = due if turns.busy else dict(jobs)
        began = time.monotonic()
        wait([job.future for job in due.values()], max(0, patience))
        patience -= time.monotonic() - began
        if due and not turns.busy:
            wait_for_any(due.values())
        starts = {}
        for number in sorted(number for number, job in due.items() if job.over):
            if start := plays[number].see(jobs.pop(number)):
                starts[number] = start
            else:
                turns.end(number)
        if starts:
            turns.start(starts)
