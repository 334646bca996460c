"""The first stages of a step: from a batch to this rank's completions, with their rewards and advantages."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

import torch
from PIL.Image import Image

from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.sample import Sample
from mmrl.sources import Draw
from mmrl.training.loop import Loop, TrainingLoop
from mmrl.training.metrics import tally_completions, tally_lengths, tally_ties
from mmrl.training.unrewarded import RewardWatch
from mmrl.utils.errors import ConfigError, RecordError, require
from mmrl.utils.seeds import derive_seed
from mmrl.utils.tally import Tally

Batch = PromptBatch | Sequence[Sample]


def prompts_of(loop: Loop, batch: Batch, tally: Tally, stage: str, warned: set[str]) -> list[Prompt]:
    """The batch's prompts. A loader worker's error stops all ranks here, or is counted if its record may be skipped."""
    with loop.ranks.together():
        if not isinstance(batch, PromptBatch):
            preparer = cast(TrainingLoop, loop).train_preparer if stage == "train" else loop.preparer
            return [_prepare(preparer, sample) for sample in batch]
        if batch.errors and not batch.skip_bad:
            raise batch.errors[0]
    if batch.skip_bad:
        tally.total(f"{stage}/skipped_records", len(batch.errors))
    for error in {str(error) for error in batch.errors} - warned:
        warned.add(error)
        warnings.warn(f"Skipped {error}", stacklevel=1)
    return batch.prompts


def _prepare(preparer: Preparer, sample: Sample) -> Prompt:
    if not isinstance(sample, Sample):
        raise ConfigError("A batch must be a list of mmrl.Sample. Give your DataLoader collate_fn=list.")
    if not all(isinstance(item, Image | Clip) for item in (*sample.images, *sample.videos)):
        raise RecordError(
            f"{sample.where}: its media are not loaded. Give PIL images and Clips, or use an mmrl DataModule."
        )
    return preparer(sample, sample.images, sample.videos)


def score(loop: Loop, rollouts: Rollouts) -> Rollouts:
    """Run the reward functions."""
    loop.mark_progress(rollouts)
    if len(rollouts):
        loop.rewards(rollouts, loop.policy.adapter.tokenizer)
    return rollouts


class Collector:
    """Samples and rewards in training. The sampler fills in those of ``signals`` that it gets for free."""

    def __init__(self, loop: TrainingLoop, signals: Collection[str]) -> None:
        self.loop = loop
        self.signals = signals
        self._empty_batches = 0
        self._watch = RewardWatch(loop)

    def count(self, prompts: Sequence[Prompt]) -> int:
        """The prompts of all ranks."""
        count = sum(self.loop.ranks.gather(len(prompts)))
        self._empty_batches = 0 if count else self._empty_batches + 1
        if self._empty_batches >= self.loop.trainer.num_training_batches:
            raise RecordError("Every training record was skipped. The warnings above give the cause for each.")
        return count

    @contextmanager
    def sampling(self, attempt: int) -> Iterator[Draw]:
        """Within this the sampler has the policy's weights. Dynamic sampling makes several attempts in a step."""
        loop = self.loop
        sampling = replace(loop.sampling, seed=derive_seed(loop.seed, loop.global_step, attempt))
        if loop.environments:
            loop.environments.recycle()
        with ExitStack() as serving:
            with loop.tally.timing("sample", loop.device):
                if not loop.source.recorded:
                    serving.enter_context(loop.sampler.serving(loop.policy, loop.ranks))
                serving.enter_context(loop.ranks.together())
            yield Draw(sampling, self._sample, loop.policy)
        self._watch.check()

    def _sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> Rollouts:
        rollouts = self.loop.generate(prompts, sampling, self.signals)
        rollouts._tally = self.loop.tally  # so that a source may log
        return rollouts

    def collect(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        loop = self.loop
        with loop.tally.timing("sample", loop.device):
            own = loop.source(prompts, draw)
            require(isinstance(own, Rollouts), f"{type(loop.source).__name__} must return what draw.generate gives.")
            require(
                type(loop.source).__module__.startswith("mmrl.")
                or not (own.completion_mask.int().diff(dim=1) > 0).any(),
                f"{type(loop.source).__name__} left a gap in completion_mask. Put what was not sampled in `inserts`.",
            )
            loop.ranks.finish_passes()
        own._tally = loop.tally
        return own

    def reward(self, own: Rollouts, sampling: Sampling) -> None:
        """Set the rewards, with the bonuses, and each completion's advantage."""
        loop = self.loop
        if not loop.uses_rewards:
            loop.mark_progress(own)
            own.reward, own.accuracy = (torch.full_like(own.reward, torch.nan) for _ in range(2))
            if loop.source.recorded:  # the source has set the advantages
                loop.tally.mean("train/length", own.lengths)
            elif len(own):
                own.set_advantage(loop.advantage(own.reward, own.group))
                tally_lengths(loop.tally, "train", own)
            return

        def sample_again(prompts: Sequence[Prompt], group_size: int) -> Rollouts:
            return score(loop, loop.generate(prompts, replace(sampling, group_size=group_size)))

        with loop.tally.timing("reward", loop.device):
            self._watch.see(score(loop, own))
            for bonus in loop.bonuses:
                name = bonus.name + "_bonus" * (bonus.name in loop.rewards.rewards)
                own.rewards[name] = bonus(own, sample_again)
                own.reward = own.reward + own.rewards[name]
        if len(own):
            own.set_advantage(loop.advantage(own.reward, own.group))
            tally_completions(loop.tally, "train", own, loop.rewards)
            tally_ties(loop.tally, own)
