"""The first stages of a step: from a batch to this rank's completions, with their rewards and advantages."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from jaxtyping import Float
from PIL.Image import Image
from torch import Tensor

from mmrl.bonuses import Bonus
from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.scaling.lockstep import in_lockstep
from mmrl.signals import Signal
from mmrl.sources import Draw, SampleAhead, Sampled
from mmrl.training.ahead import Ahead
from mmrl.training.loop import Loop, TrainingLoop
from mmrl.training.metrics import tally_completions, tally_kinds, tally_lengths, tally_ties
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
    rollouts._rewarded = torch.ones_like(rollouts._rewarded)
    return rollouts


class Collector:
    """Samples and rewards in training. The sampler fills in those of ``signals`` that it gets for free."""

    def __init__(self, loop: TrainingLoop, signals: Mapping[str, Signal]) -> None:
        self.loop = loop
        self.signals = signals
        self._empty_batches = 0
        self._watch = RewardWatch(loop)
        self._sources = loop.source._chain()
        ahead = [each for each in self._sources if isinstance(each, SampleAhead) and each.staleness]
        self._ahead = Ahead(loop, ahead[0]) if ahead else None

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
        draw: Draw = Draw(sampling, lambda own, how: draw._fresh(loop.generate(own, how, self.signals)), loop.policy)
        draw._host, draw._score = loop, partial(score, loop)
        if loop.environments:
            loop.environments.recycle()
        with ExitStack() as serving:
            with loop.tally.timing("sample", loop.device):
                if self._ahead:
                    self._ahead.wait()
                for source in self._sources:
                    serving.enter_context(source._serving(draw))
                if not loop.source.recorded:
                    serving.enter_context(loop.sampler.serving(loop.policy, loop.ranks))
                serving.enter_context(loop.ranks.together())
            yield draw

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
        if self._ahead:
            own.log("staleness", (loop.global_step - own.version[~own.rescored]) / (loop.minibatches * loop.passes))
        return own

    def reward(self, own: Rollouts, draw: Draw) -> Rollouts:
        """The completions with their rewards, and with the bonuses and signals that may have to sample."""
        loop = self.loop
        if not loop.uses_rewards:
            loop.mark_progress(own)
            own.reward, own.accuracy = (torch.full_like(own.reward, torch.nan) for _ in range(2))
            return own

        def sample_again(prompts: Sequence[Prompt], group_size: int) -> Rollouts:
            return score(loop, loop.generate(prompts, replace(draw.sampling, group_size=group_size)))

        with loop.tally.timing("reward", loop.device):
            loop.mark_progress(own := draw.reward(own))
            for bonus in loop.bonuses:
                if not hasattr(bonus, "with_policy"):
                    self._add(own, bonus, bonus(own, sample_again))
        for name, signal in self.signals.items():
            if hasattr(signal, "from_branches"):
                with loop.tally.timing("signals", loop.device):
                    self._set_advantage(own)
                    own.signals[name] = signal.from_branches(own, lambda branches: draw.reward(draw.branch(branches)))
        return own

    def start_next(self, batch: Batch, index: int) -> None:
        """If the source samples ahead, set the server to work on the batch after this one."""
        if self._ahead:
            self._ahead.start(batch, last=index + 1 >= self.loop.trainer.num_training_batches)

    def compare(self, own: Rollouts, draw: Draw) -> Rollouts:
        """Once the sampler has stopped: the completions that are to be trained, with their advantages."""
        loop = self.loop
        if loop.source.recorded:  # the source has set them
            loop.tally.mean("train/length", own.lengths)
            return own
        for bonus in loop.bonuses if loop.uses_rewards else ():
            if hasattr(bonus, "with_policy"):
                timing = loop.tally.timing("reward", loop.device)
                with timing, in_lockstep(loop.policy, loop.ranks), loop.ranks.together(), torch.no_grad():
                    self._add(own, bonus, bonus.with_policy(own, loop.policy))
        own._rewarded = torch.zeros_like(own._rewarded)  # a source that keeps them has them scored afresh
        self._watch.see(own)
        self._watch.check()
        self._set_advantage(own)
        if type(loop.source) is not Sampled:
            with loop.ranks.together():
                for source in self._sources:
                    source.after_advantages(own, draw)
            if len(self._sources) > 1 or any(own.kinds):
                tally_kinds(loop.tally, own)
            own = own.select(own.trained.nonzero()[:, 0].tolist())
        if len(own) and loop.uses_rewards:
            tally_completions(loop.tally, "train", own, loop.rewards)
            tally_ties(loop.tally, own)
        elif len(own):
            tally_lengths(loop.tally, "train", own)
        return own

    def _add(self, own: Rollouts, bonus: Bonus, values: Float[Tensor, "batch"]) -> None:
        own.rewards[self._name(bonus)], own.reward = values, own.reward + values

    def _name(self, bonus: Bonus) -> str:
        return bonus.name + "_bonus" * (bonus.name in self.loop.rewards.rewards)

    def _set_advantage(self, own: Rollouts) -> None:
        loop = self.loop
        if not len(own):
            return
        weights = {name: reward.weight for name, reward in loop.rewards.rewards.items()}
        weights |= dict.fromkeys(map(self._name, loop.bonuses), 1.0)
        rewards = {name: values.where(own.counted, torch.nan) for name, values in own.rewards.items()}
        counted = replace(own, reward=own.reward.where(own.counted, torch.nan), rewards=rewards)
        own.set_advantage(loop.advantage.of(counted, weights if loop.uses_rewards else {}))
