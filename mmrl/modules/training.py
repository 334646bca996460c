"""The training loop, which joins the stages of ``mmrl.training`` into a step. A subclass supplies the method."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import AdamW, Optimizer

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus
from mmrl.credit.base import TokenCredit
from mmrl.modules.base import PolicyModule
from mmrl.objectives.loss import Loss
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.preparer import Preparer
from mmrl.records.part import Part
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.randomness import random_states, set_random_states
from mmrl.signals.builtin import resolve
from mmrl.sources import Source
from mmrl.teachers import Teacher
from mmrl.teachers.roster import Roster
from mmrl.training.batches import Batch, prompts_of
from mmrl.training.checkpoint_state import describe, load_states, states_of, with_settings
from mmrl.training.checks import check_parts, check_trainer_options, count_updates
from mmrl.training.collect import Collector
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.training.measure import Measurer
from mmrl.training.monitors import share_step_axis
from mmrl.training.precision import float32_by_default, warn_of_lost_updates
from mmrl.training.schedule import Decay, Schedule
from mmrl.training.teaching import check_teachers, teachers_of
from mmrl.training.update import Updater
from mmrl.utils.errors import not_negative, require
from mmrl.utils.tally import Tally


class TrainingModule(PolicyModule):
    """Each step collects completions, rewards them, measures signals, assigns credit and updates the weights.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        learning_rate: The learning rate after warm-up.
        optimizer: Any torch optimiser, by class. Default: fused AdamW without weight decay.
        warmup_steps: Updates over which the rate rises.
        lr_decay: How the rate falls toward 0 over the rest of the run.
        max_grad_norm: Gradients are clipped to this global norm. null is off.

    Attributes:
        rollouts: During its updates, the whole rollout, from all ranks.
        total_updates: The length of the run, which is infinite if it is not known.
    """

    source: Source
    loss: Loss
    uses_rewards = True

    def __init__(
        self,
        model_name: str,
        *,
        learning_rate: float = 1e-6,
        optimizer: Callable[[Iterable, float], Optimizer] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "none",
        max_grad_norm: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        not_negative(learning_rate=learning_rate, warmup_steps=warmup_steps)
        require(max_grad_norm is None or max_grad_norm > 0, "max_grad_norm must be positive, or null for no clipping.")
        self.automatic_optimization = False
        self.bonuses: list[Bonus] = []
        self.dynamic_sampling = False
        self.advantage = GroupAdvantage()
        self.credit: list[TokenCredit] = []
        self.minibatches = self.passes = 1
        self.teacher: Teacher | None = None
        self.learning_rate = learning_rate
        self.make_optimizer = optimizer or partial(AdamW, weight_decay=0.0, fused=True)
        self.warmup_steps = warmup_steps
        self.lr_decay = lr_decay
        self.max_grad_norm = max_grad_norm
        self.rollouts: Rollouts | None = None
        self.tally = Tally()
        self._pool = GroupPool(1)
        self._schedule = Schedule(self)
        self._references: list[Policy] = []  # not a submodule, so that it stays out of checkpoints
        self._random_states: list[dict[str, Any]] = []
        self._stored_optimizer: dict[str, Any] = {}
        self._stored_teachers: dict[str, Any] = {}
        self._roster: Roster | None = None

    @property
    def parts(self) -> list[Part]:
        """All that makes up the method."""
        loss = self.loss
        parts = [*self.source._chain(), *self.bonuses, self.advantage, *self.credit, loss.objective, loss.aggregation]
        return [*parts, *loss.terms, *filter(None, [loss.correction])]

    @property
    def train_preparer(self) -> Preparer:
        """The preparer of training records."""
        preparer = replace(self.preparer, responses=self.source.responses) if self.source.recorded else self.preparer
        return self.teachers.preparer(preparer) if self.teachers.teachers else preparer

    @property
    def teachers(self) -> Roster:
        """``teacher``, and those that the method brings. It needs their processors alone, until training starts."""
        if self._roster is None:
            self._roster = Roster(teachers_of(self.teacher, self.parts), self.origin, self.preparer.adapter)
        return self._roster

    @property
    def between_rollouts(self) -> bool:
        """False while dynamic sampling holds groups, which a checkpoint would not."""
        return not self._pool.rounds

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """``outputs["rollouts"]`` has the completions of all ranks, or is None if nothing was learnt."""
        rollouts, step = None, self.global_step
        with self.tally.timing("step", self.device), float32_by_default():
            prompts = prompts_of(self, batch, self.tally, "train", self._skipped)
            if count := self._collector.count(prompts):
                with self._collector.sampling(attempt=len(self._pool.rounds)) as draw:
                    own = self._collector.collect(prompts, draw)
                    own = self._collector.reward(own, draw)
                    self._collector.start_next(batch, batch_idx)
                rollouts = self._measurer.measure(self._collector.compare(own, draw), count)
            if rollouts:
                with self.tally.timing("update", self.device):
                    self._learn(rollouts)
            for model in (self.policy, *self._references):
                model.forget_features()
            self.teachers.finish(rollouts, step, self.global_step)
        if self.between_rollouts:
            results, self.tally = Tally.merged(self.ranks.gather(self.tally)).results(), Tally()
            self._log(results, on_progress_bar=self._headlines())
        return {"rollouts": rollouts}

    def _learn(self, rollouts: Rollouts) -> None:
        for part in self.parts:
            part.observe(rollouts)
        for update in self._updater.updates(rollouts):
            self._update(update)

    def _update(self, update: Rollouts) -> None:
        self._updater.credit(update)
        self._updater.update(update, self.optimizers(), self._schedule)

    def _headlines(self) -> list[str]:
        return ["train/reward" if self.uses_rewards else "train/loss", "train/entropy"]

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Adds none. It is the one hook that Lightning calls before it checks the trainer's options itself."""
        if self.trainer.state.fn == "fit":
            check_trainer_options(self.trainer.gradient_clip_val, self.trainer.accumulate_grad_batches)
        return super().configure_callbacks()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            readers = (*self.parts, *self.trainer.callbacks)  # type: ignore[attr-defined]
            self._signals = resolve(need for each in readers for need in getattr(each, "needs", ()))
            self._collector = Collector(self, self._signals)
            self._measurer = Measurer(self, self._signals, self._references, self._pool)
            self._updater = Updater(self)
            check_parts(self, [*self._signals.values(), *self._updater.gradient.live.values()])
            check_teachers(self, self._signals.values())
            if self.trainer.is_global_zero and not self.policy_options.lora:
                warn_of_lost_updates(self.trainer.precision, self.learning_rate)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """A subclass may return one optimiser, alone or with a scheduler, which is stepped after each update."""
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad], self.learning_rate)
        optimizer.register_load_state_dict_pre_hook(
            lambda own, state: with_settings(own, state, self._stored_optimizer)
        )
        return [optimizer], [self._schedule.scheduler_for(optimizer)]

    def on_fit_start(self) -> None:
        if self.teachers.needs_reference or any(signal.needs_reference for signal in self._signals.values()):
            self._load_reference()
        own, dtype = self.policy_options, torch.float32 if self.trainer.precision == "32-true" else torch.bfloat16
        options = PolicyOptions(
            share_prefix=None if own.share_prefix else own.share_prefix,
            micro_batch_tokens=own.micro_batch_tokens,
            feature_cache_gb=own.feature_cache_gb,
            speedups=own.speedups,
        )
        self.teachers.load(lambda origin, adapter: self._load(origin, adapter, options, dtype, frozen=True))

    def _load_reference(self) -> None:
        if not self._references and not self.policy_options.lora:
            # From the model's own files, never a copy of the policy, which a checkpoint may have changed.
            self._references += [self._load_policy(replace(self.policy_options, gradient_checkpointing=False), True)]
            self._references[0].share_with(self.policy)

    def on_train_start(self) -> None:
        self.total_updates = count_updates(self)
        self._schedule.start()
        self.teachers.start(self.policy, self._stored_teachers)
        self._stored_teachers = {}
        share_step_axis(self.trainer)
        if len(self._random_states) == self.ranks.count:
            set_random_states(self._random_states[self.ranks.rank], self.device)
        self._random_states = []

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.global_step >= self.total_updates:
            self.trainer.should_stop = True  # so that Lightning validates the final weights, whatever the interval

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["mmrl"]["random"] = self.ranks.gather(random_states(self.device))
        checkpoint["mmrl"]["optimizer"] = next(map(describe, self.trainer.optimizers), {})
        checkpoint["mmrl"]["parts"] = states_of(self.parts)
        if teachers := self._stored_teachers or (self._roster and self._roster.state()):
            checkpoint["mmrl"]["teachers"] = {kind: dict(weights) for kind, weights in teachers.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._random_states = checkpoint["mmrl"]["random"]
        self._stored_optimizer = checkpoint["mmrl"].get("optimizer", {})
        self._stored_teachers = checkpoint["mmrl"].get("teachers", {})
        load_states(self.parts, checkpoint["mmrl"]["parts"])
