"""Dummy episodes, with as many observations as a run's limits allow."""

from dataclasses import replace
from itertools import count
from typing import Any

from mmrl.planning.workload import Workload, numbered
from mmrl.policy.preparer import Preparer
from mmrl.records.episode import Call, Episode
from mmrl.records.insert import Insert
from mmrl.records.rollouts import Rollouts


class DummyEpisodes:
    """Takes the place of ``MultiTurn``. Each observation is like a prompt, cut to its share of the limit."""

    def __init__(self, module: Any, workload: Workload) -> None:
        sampling, self.turns = module.sampling, module.max_turns
        self.with_media = min(self.turns - 1, sampling.observation_media) if workload.media_size else 0
        share = max(1, sampling.observation_tokens // max(1, self.turns - 1))
        preparer, text = Preparer(module.preparer.adapter, None), replace(workload, text_tokens=min(share // 2 + 1, 64))
        self.contexts = [replace(text, media_size=None).prompt(preparer)] * (self.turns - 1)
        if self.with_media:
            self.contexts[: self.with_media] = [
                text.prompt(replace(preparer, max_prompt_tokens=share))
            ] * self.with_media
        self.numbers = count()

    def __call__(self, sampler: Any, *arguments: Any) -> Rollouts:
        rollouts: Rollouts = sampler(*arguments)
        length = rollouts.completion_ids.shape[1]
        places = sorted({length * turn // self.turns for turn in range(1, self.turns)} - {0})
        rollouts.inserts = [
            tuple(
                Insert(at, numbered(context, f"seen {next(self.numbers)}", ""), (1, len(context) - 1))
                for at, context in zip(places, self.contexts, strict=False)
            )
            for _ in range(len(rollouts))
        ]
        calls = [Call("tool", turn=turn) for turn in range(len(places))]
        episode = Episode([""] * (len(places) + 1), [], calls, [0.0] * (len(places) + 1), self.with_media)
        rollouts.episodes = [episode] * len(rollouts)
        return rollouts
