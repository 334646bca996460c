"""Validation, testing and prediction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.training.collect import score
from mmrl.training.loop import Loop
from mmrl.training.metrics import tally_completions, tally_passes
from mmrl.utils.seeds import derive_seed
from mmrl.utils.tally import Tally


def evaluate(loop: Loop, prompts: Sequence[Prompt], tally: Tally, stage: str) -> Rollouts | None:
    """The completions of all ranks, or None if there are none. Predictions are not scored."""
    # The same seed each time, so that two evaluations differ by the weights alone.
    sampling = replace(loop.val_sampling, seed=derive_seed(loop.seed, "eval"))
    with loop.sampler.serving(loop.policy, loop.ranks), loop.ranks.together():
        rollouts = loop.sampler(loop.policy, prompts, sampling)
        loop.ranks.finish_passes()
        if stage != "predict" and prompts:
            tally_completions(tally, stage, score(loop, rollouts), loop.rewards)
            tally_passes(tally, stage, rollouts, loop.rewards)
    loop.policy.forget_features()
    return loop.ranks.join(rollouts) or None


def predictions(rollouts: Rollouts) -> list[dict[str, Any]]:
    samples = [prompt.sample for prompt in rollouts.prompts]
    return [
        {
            "id": samples[index].id,
            "question": samples[index].question,
            "answer": samples[index].answer,
            "completions": [rollouts.texts[row] for row in rows],
        }
        for index, rows in rollouts.groups().items()
    ]
