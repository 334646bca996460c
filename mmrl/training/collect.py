"""The first stages of a step: from a batch to this rank's completions, with their rewards and advantages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.bonuses import Bonus
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.lockstep import in_lockstep
from mmrl.signals import Signal
from mmrl.sources import Branch, Draw, SampleAhead, Sampled
from mmrl.training.ahead import Ahead
from mmrl.training.batches import Batch
from mmrl.training.loop import Loop, TrainingLoop
from mmrl.training.metrics import tally_completions, tally_kinds, tally_lengths, tally_ties
from mmrl.training.unrewarded import RewardWatch
from mmrl.utils.errors import RecordError, require
from mmrl.utils.seeds import derive_seed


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

        def continued(branches: Sequence[Branch]) -> Rollouts:
            """Every rank calls it once for a signal."""
            found = draw.branch(branches)
            loop.ranks.finish_passes()
            return draw.reward(found)

        with loop.tally.timing("reward", loop.device):
            loop.mark_progress(own := draw.reward(own))
            for bonus in loop.bonuses:
                if not hasattr(bonus, "with_policy"):
                    self._add(own, bonus, bonus(own, sample_again))
        for name, signal in self.signals.items():
            if hasattr(signal, "from_branches"):
                with loop.tally.timing("signals", loop.device):
                    self._set_advantage(own)
                    own.signals[name] = signal.from_branches(own, continued)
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
