"""GRPO, which joins the stages of ``mmrl.training`` into a step: collect, reward, measure, credit, update."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus
from mmrl.credit.base import TokenCredit, as_list
from mmrl.modules.base import PolicyModule
from mmrl.objectives import Aggregation, ClippedObjective, Correction, LossTerm, Objective, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.objectives.terms import ReferenceKL
from mmrl.policy.policy import Policy
from mmrl.records.part import Part
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.randomness import random_states, set_random_states
from mmrl.signals.builtin import resolve
from mmrl.sources import Sampled, Source
from mmrl.training.checkpoint_state import describe, load_states, reschedule, states_of, with_settings
from mmrl.training.checks import check_parts, count_updates
from mmrl.training.collect import Batch, Collector, prompts_of
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.training.measure import Measurer
from mmrl.training.precision import float32_by_default, warn_of_lost_updates
from mmrl.training.schedule import Decay, learning_rate_factor
from mmrl.training.update import Updater
from mmrl.utils.errors import at_least_one, not_negative, require
from mmrl.utils.tally import Tally


class GRPO(PolicyModule):
    """Group relative policy optimisation: sample a group of completions per prompt, and move toward the better ones.

    One batch of prompts gives one rollout, which feeds ``minibatches * passes`` updates. A step is an update.

    Args:
        model_name: A Hugging Face Hub id, or a folder.
        group_size: Completions per prompt.
        source: Decides which completions a step gets. Default: Sampled, which samples a group for each prompt.
        bonuses: Additions to the reward that depend on the whole group.
        dynamic_sampling: Drop groups whose accuracies tie, and sample further batches until one is full.
        max_sampling_rounds: With dynamic sampling, the most batches that one rollout may take.
        advantage: From rewards to one advantage per completion. Default: the objective's own, or else the method's.
        credit: Rules that turn it into one advantage per token, applied in order.
        objective: The loss of each token. Default: ClippedObjective.
        aggregation: How tokens are averaged. Default: the objective's own, or else the method's: for GRPO, TokenMean.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
        loss_terms: Further terms of the loss.
        correction: Importance weights for the gap between the sampler and the trainer.
        minibatches: A rollout's prompts are split into this many updates.
        passes: Epochs over each rollout.
        learning_rate: The learning rate after warm-up.
        optimizer: Any torch optimiser, by class. Default: fused AdamW without weight decay.
        warmup_steps: Updates over which the rate rises.
        lr_decay: How the rate falls toward 0 over the rest of the run.
        max_grad_norm: Gradients are clipped to this global norm. null is off.

    Attributes:
        rollouts: During its updates, the whole rollout, from all ranks.
        total_updates: The length of the run, which is infinite if it is not known.
    """

    # How the KL estimate is bounded: the size of its log-ratio, and its value. Papers differ here.
    _kl_bounds: tuple[float, float | None] = (20.0, 10.0)
    # What applies if neither the config nor the objective names one.
    _advantage: GroupAdvantage = GroupAdvantage()
    _aggregation: Aggregation = TokenMean()

    def __init__(
        self,
        model_name: str,
        *,
        group_size: int = 8,
        source: Source | None = None,
        bonuses: list[Bonus] | None = None,
        dynamic_sampling: bool = False,
        max_sampling_rounds: int = 10,
        advantage: GroupAdvantage | None = None,
        credit: TokenCredit | list[TokenCredit] | None = None,
        objective: Objective | None = None,
        aggregation: Aggregation | None = None,
        kl_coef: float = 0.0,
        loss_terms: list[LossTerm] | None = None,
        correction: Correction | None = None,
        minibatches: int = 1,
        passes: int = 1,
        learning_rate: float = 1e-6,
        optimizer: Callable[[Iterable, float], Optimizer] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "none",
        max_grad_norm: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        require(group_size >= 2, f"group_size must be at least 2, or there is nothing to compare; got {group_size}.")
        at_least_one(minibatches=minibatches, passes=passes, max_sampling_rounds=max_sampling_rounds)
        not_negative(kl_coef=kl_coef, learning_rate=learning_rate, warmup_steps=warmup_steps)
        require(max_grad_norm is None or max_grad_norm > 0, "max_grad_norm must be positive, or null for no clipping.")
        self.automatic_optimization = False
        self.sampling.group_size = group_size
        self.source = source or Sampled()
        self.bonuses = list(bonuses or [])
        self.dynamic_sampling = dynamic_sampling
        objective = objective or ClippedObjective()
        self.advantage = advantage or objective.advantage or self._advantage
        self.credit = as_list(credit)
        kl = [ReferenceKL(kl_coef, *self._kl_bounds)] if kl_coef else []
        terms = [*kl, *(loss_terms or [])]
        self.loss = Loss(objective, aggregation or objective.aggregation or self._aggregation, terms, correction)
        self.minibatches = minibatches
        self.passes = passes
        self.learning_rate = learning_rate
        self.make_optimizer = optimizer or partial(AdamW, weight_decay=0.0, fused=True)
        self.warmup_steps = warmup_steps
        self.lr_decay = lr_decay
        self.max_grad_norm = max_grad_norm
        self.rollouts: Rollouts | None = None
        self._pool = GroupPool(max_sampling_rounds)
        self._references: list[Policy] = []  # not a submodule, so that it stays out of checkpoints
        self._random_states: list[dict[str, Any]] = []
        self._stored_optimizer: dict[str, Any] = {}
        self.tally = Tally()

    @property
    def parts(self) -> list[Part]:
        """All that makes up the method."""
        loss = self.loss
        parts = [self.source, *self.bonuses, self.advantage, *self.credit, loss.objective, loss.aggregation]
        return [*parts, *loss.terms, *filter(None, [loss.correction])]

    @property
    def between_rollouts(self) -> bool:
        """False while dynamic sampling holds groups, which a checkpoint would not."""
        return not self._pool.rounds

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """``outputs["rollouts"]`` has the completions of all ranks, or is None if nothing was learnt."""
        rollouts = None
        with self.tally.timing("step", self.device), float32_by_default():
            prompts = prompts_of(self, batch, self.tally, "train", self._skipped)
            if count := self._collector.count(prompts):
                with self._collector.sampling(attempt=len(self._pool.rounds)) as draw:
                    own = self._collector.collect(prompts, draw)
                    self._collector.reward(own, draw.sampling)
                rollouts = self._measurer.measure(own, count)
            if rollouts:
                with self.tally.timing("update", self.device):
                    for update in self._updater.updates(rollouts):
                        self._updater.credit(update)
                        self._updater.update(update, self.optimizers(), self.lr_schedulers())
            for model in (self.policy, *self._references):
                model.forget_features()
        if self.between_rollouts:
            results, self.tally = Tally.merged(self.ranks.gather(self.tally)).results(), Tally()
            self._log(results, on_progress_bar=["train/reward", "train/entropy"])
        return {"rollouts": rollouts}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            readers = (*self.parts, *self.trainer.callbacks)  # type: ignore[attr-defined]
            self._signals = resolve(need for each in readers for need in getattr(each, "needs", ()))
            self._collector = Collector(self, self._signals)
            self._measurer = Measurer(self, self._signals, self._references, self._pool)
            self._updater = Updater(self)
            check_parts(self, [*self._signals.values(), *self._updater.gradient.live.values()])
            if self.trainer.is_global_zero and not self.policy_options.lora:
                warn_of_lost_updates(self.trainer.precision, self.learning_rate)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad], self.learning_rate)
        optimizer.register_load_state_dict_pre_hook(
            lambda own, state: with_settings(own, state, self._stored_optimizer)
        )
        return [optimizer], [LambdaLR(optimizer, self._rate_factor)]

    def _rate_factor(self, step: int) -> float:
        return learning_rate_factor(step, self.warmup_steps, self.lr_decay, self.total_updates)

    def on_fit_start(self) -> None:
        needed = any(signal.needs_reference for signal in self._signals.values())
        if needed and not self._references and not self.policy_options.lora:
            # From the model's own files, never a copy of the policy, which a checkpoint may have changed.
            self._references += [self._load_policy(replace(self.policy_options, gradient_checkpointing=False), True)]
            self._references[0].share_with(self.policy)

    def on_train_start(self) -> None:
        self.total_updates = count_updates(self)
        reschedule(self.lr_schedulers(), self._rate_factor)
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

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._random_states = checkpoint["mmrl"]["random"]
        self._stored_optimizer = checkpoint["mmrl"].get("optimizer", {})
        load_states(self.parts, checkpoint["mmrl"]["parts"])
