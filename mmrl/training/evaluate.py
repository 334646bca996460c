"""Validation, testing and prediction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.auto import voted_answer
from mmrl.rewards.base import Completion
from mmrl.rewards.runtime.completions import prefill_of, reply_of, restore_tags
from mmrl.rewards.scoring import RewardSet
from mmrl.training.batches import Batch, prompts_of
from mmrl.training.loop import Loop
from mmrl.training.metrics import tally_episodes
from mmrl.training.scores import Outcome, Scores, score_table
from mmrl.training.sets import EvalSet, SetBatch
from mmrl.utils.seeds import derive_seed
from mmrl.utils.tally import Tally


class Evaluator:
    """Samples and scores held-out records.

    Attributes:
        tally: This rank's other figures of the evaluation under way.
        scores: The table of the last evaluation that ended.
    """

    def __init__(self, loop: Loop, warned: set[str]) -> None:
        self.loop = loop
        self.warned = warned
        self.tally = Tally()
        self.scores: list[Scores] = []
        self._outcomes: list[Outcome] = []
        self._rewards: set[RewardSet] = set()

    def step(self, batch: Batch, stage: str) -> dict[str, Any]:
        """``rollouts`` has the completions of all ranks. It is None if there are none, or if their media were altered.

        ``scored`` has them in either case, and ``outcomes`` has an entry for each of their records.
        """
        loop, of = self.loop, _set_of(batch)
        rewards = of.rewards or loop.rewards
        self._rewards.add(rewards)
        # A bad record is counted where it comes unaltered.
        prompts = prompts_of(loop, batch, Tally() if of.media else self.tally, stage, self.warned)
        rollouts = self._sample(prompts, rewards)
        for name, count in rewards.take_counts().items():
            for prefix in {stage, f"{stage}/{of.name}".rstrip("/")}:
                self.tally.total(f"{prefix}/reward/{name}", count)
        if rollouts and not of.media and loop.ranks.rank == 0:  # it has those of all ranks
            tally_episodes(self.tally, stage, rollouts)
        outcomes = _outcomes(rollouts, of, rewards) if rollouts else []
        self._outcomes += outcomes
        return {"rollouts": None if of.media else rollouts, "scored": rollouts, "outcomes": outcomes}

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        rollouts = self._sample(prompts_of(self.loop, batch, self.tally, "predict", self.warned), None)
        if not rollouts:
            return []
        name, samples = _set_of(batch).name, [prompt.sample for prompt in rollouts.prompts]
        truncated = rollouts.truncated.tolist()
        return [
            {
                **({"set": name} if name else {}),
                "id": samples[index].id,
                "question": samples[index].question,
                "answer": samples[index].answer,
                "completions": [rollouts.texts[row] for row in rows],
                "truncated": [truncated[row] for row in rows],
                **(
                    {"episodes": [each.plain() for each in own]}
                    if (own := [e for row in rows if (e := rollouts.episodes[row])])
                    else {}
                ),
            }
            for index, rows in rollouts.groups().items()
        ]

    def _sample(self, prompts: Sequence[Prompt], rewards: RewardSet | None) -> Rollouts | None:
        loop = self.loop
        # The same seed each time, so that two evaluations differ by the weights alone.
        sampling = replace(loop.val_sampling, seed=derive_seed(loop.seed, "eval"))
        if loop.environments:
            loop.environments.recycle()
        with loop.sampler.serving(loop.policy, loop.ranks), loop.ranks.together():
            rollouts = loop.generate(prompts, sampling)
            loop.ranks.finish_passes()
            if rewards and prompts:
                loop.mark_progress(rollouts)
                rewards(rollouts, loop.policy.adapter.tokenizer)
            else:
                restore_tags(rollouts, loop.policy.adapter.tokenizer)
        loop.policy.forget_features()
        return loop.ranks.join(rollouts) or None

    def results(self, stage: str) -> dict[str, float]:
        """Every metric of the evaluation that has just ended. All ranks must call this."""
        self.scores, tally = score_table(self._outcomes), self.tally
        self._outcomes, self.tally = [], Tally()
        results = {f"{row.prefix(stage)}/{name}": value for row in self.scores for name, value in row.metrics.items()}
        return results | Tally.merged(self.loop.ranks.gather(tally)).results()

    def close(self) -> None:
        while self._rewards:
            self._rewards.pop().close()


def _set_of(batch: Batch) -> EvalSet:
    return batch.of if isinstance(batch, SetBatch) else EvalSet()


def _outcomes(rollouts: Rollouts, of: EvalSet, rewards: RewardSet) -> list[Outcome]:
    judged, passed = (flags.tolist() for flags in rewards.passed(rollouts))
    columns = {"reward": rollouts.reward, **{f"reward/{name}": each for name, each in rollouts.rewards.items()}}
    columns |= {"length": rollouts.lengths, "truncated": rollouts.truncated}
    values = {name: each.float().tolist() for name, each in columns.items()}
    outcomes = []
    for index, rows in rollouts.groups().items():
        prompt = rollouts.prompts[index]
        sample = prompt.sample
        correct = [passed[row] if judged[row] else None for row in rows]
        votes = (
            [_vote(prompt, reply_of(rollouts, row), bool(values["truncated"][row])) for row in rows]
            if len(rows) > 1
            else []
        )
        own = {name: [each[row] for row in rows] for name, each in values.items()}
        record = f"{sample.where} {sample.id}"
        outcomes.append(Outcome(of.name, of.media, record, of.categories(sample), correct, votes, own))
    return outcomes


def _vote(prompt: Prompt, text: str, truncated: bool) -> str | None:
    return voted_answer(Completion(prefill_of(prompt) + text, prompt.sample, truncated=truncated))
