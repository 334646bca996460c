"""Sampling the next batch on a vLLM server while the trainer learns from this one."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.scaling.ranks import Ranks
from mmrl.sources.base import Draw, Request, Source
from mmrl.utils.errors import require


@dataclass
class _Flight:
    prompts: Sequence[Prompt]
    version: int
    rollouts: Future[Rollouts]


class SampleAhead(Source):
    """Has a vLLM server sample the next batch while this one is trained, as in verl's one-step-off policy.

    Its completions are corrected: they keep the log-probs that they were sampled with, and a ``Correction`` or an
    objective that is anchored on the sampler takes the ratio to those. Without either, it gets TruncatedCorrection.

    Args:
        staleness: How many rollouts old the sampling weights are: 1, or 0 to sample within the step.
    """

    _is_strategy = True

    def __init__(self, staleness: int = 1) -> None:
        require(staleness in (0, 1), f"staleness must be 0 or 1, got {staleness}.")
        self.staleness = staleness
        self.traits = ("samples_ahead",) if staleness else ()
        self._ranks = Ranks()
        self._flight: _Flight | None = None
        # From a checkpoint, by each prompt's seed: the weights' version, and each completion's ids and log-probs.
        self._stored: dict[int, tuple[int, list[tuple[list[int], list[float]]]]] = {}

    def check(self, module: Any) -> None:
        self._ranks = module.ranks

    def _start(self, prompts: Sequence[Prompt], version: int, rollouts: Future[Rollouts]) -> None:
        """The next step's batch is on its way."""
        self._flight, self._stored = _Flight(prompts, version, rollouts), {}

    def _wait(self) -> float:
        """For that batch. Returns the seconds."""
        began = time.perf_counter()
        if self._flight:
            self._flight.rollouts.exception()
        return time.perf_counter() - began

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        size, flight = draw.sampling.group_size, self._flight
        flown = {id(prompt): index for index, prompt in enumerate(flight.prompts)} if flight else {}
        stored = [prompt for prompt in prompts if prompt.seed in self._stored] if self._stored else []
        stored = [prompt for prompt in stored if len(self._stored[prompt.seed][1]) >= size]
        ready = flown.keys() | map(id, stored)
        parts = [draw.generate([Request(prompt, size) for prompt in prompts if id(prompt) not in ready])]
        if flight and (indices := [flown[id(prompt)] for prompt in prompts if id(prompt) in flown]):
            whole = flight.rollouts.result()
            groups = whole.groups()
            parts.append(draw._fresh(whole.select([row for index in indices for row in groups[index][:size]])))
            parts[-1].version.fill_(flight.version)
        if stored:
            turns = [Turn(*each) for prompt in stored for each in self._stored[prompt.seed][1][:size]]
            parts.append(draw._fresh(rollouts_of(draw._host.policy, stored, draw.sampling, turns)))
            parts[-1].version.fill_(self._stored[stored[0].seed][0])
        return draw.join(parts, prompts)

    def state_dict(self) -> dict[str, Any]:
        """All ranks' batches in flight, once they have landed. Episodes, and a batch that failed, are left out."""
        own, flight = self._stored, self._flight
        if flight and not flight.rollouts.exception() and not any((found := flight.rollouts.result()).episodes):
            ids, logp, lengths = (each.tolist() for each in (found.completion_ids, found.sampler_logp, found.lengths))
            own = {
                flight.prompts[index].seed: (
                    flight.version,
                    [(ids[r][: lengths[r]], logp[r][: lengths[r]]) for r in rows],
                )
                for index, rows in found.groups().items()
            }
        return {"batch": {seed: each for part in self._ranks.gather(own) for seed, each in part.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored, self._flight = state_dict["batch"], None
