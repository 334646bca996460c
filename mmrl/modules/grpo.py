"""The training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus
from mmrl.credit.base import TokenCredit, as_list
from mmrl.modules.base import Batch, PolicyModule
from mmrl.objectives import Aggregation, ClippedObjective, Correction, LossTerm, Objective, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.objectives.terms import ReferenceKL
from mmrl.policy.policy import Policy
from mmrl.records.part import Part
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.scaling.gradients import clip_by_global_norm
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.randomness import random_states, set_random_states
from mmrl.signals import Models
from mmrl.signals.builtin import ReferenceLogp, measure, resolve
from mmrl.training.checkpoint_state import describe, load_states, reschedule, states_of, with_settings
from mmrl.training.checks import check_parts, count_updates
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.training.gradient import Gradient
from mmrl.training.hooks import CallbackTerm, after_credit, having, per_token
from mmrl.training.metrics import tally_answers, tally_ties
from mmrl.training.precision import float32_by_default, warn_of_lost_updates
from mmrl.training.schedule import Decay, learning_rate_factor
from mmrl.training.shares import measure_share
from mmrl.utils.errors import MMRLError, RecordError, at_least_one, not_negative, require
from mmrl.utils.seeds import derive_seed
from mmrl.utils.tally import Tally


class GRPO(PolicyModule):
    """Group relative policy optimisation: sample a group of answers to each prompt, and move toward the better ones.

    One batch of prompts gives one rollout, which feeds ``minibatches * passes`` updates. A step is an update.

    Args:
        model_name: A Hugging Face Hub id, or a folder.
        group_size: Answers to each prompt.
        bonuses: Additions to the reward that depend on the whole group.
        dynamic_sampling: Drop groups whose accuracies tie, and go on to further batches until one is full.
        max_sampling_rounds: With dynamic sampling, the most batches that one rollout may take.
        advantage: From rewards to one advantage per answer. Default: the objective's own, or else the method's.
        credit: Rules that turn it into one advantage per token, applied in order.
        objective: The loss of each token. Default: ClippedObjective.
        aggregation: How tokens are averaged. Default: the objective's own, or else the method's: for GRPO, TokenMean.
        kl_coef: The weight of the KL divergence from the starting model. At 0 that model is not loaded.
        loss_terms: Further terms of the loss.
        correction: Importance weights for the gap between the sampler and the trainer.
        minibatches: A rollout's prompts are split into this many updates.
        passes: How many times a rollout is gone through.
        learning_rate: The rate after warm-up.
        optimizer: Any torch optimiser, by class. Default: fused AdamW without weight decay.
        warmup_steps: Updates over which the rate rises.
        lr_decay: How the rate falls toward 0 over the rest of the run.
        max_grad_norm: Gradients are scaled down to this global norm. null is off.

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
        self._empty_batches = 0
        self._tally = Tally()

    @property
    def parts(self) -> list[Part]:
        """All that makes up the method."""
        loss = self.loss
        parts = [*self.bonuses, self.advantage, *self.credit, loss.objective, loss.aggregation, *loss.terms]
        return [*parts, loss.correction] if loss.correction else parts

    @property
    def between_rollouts(self) -> bool:
        """False while dynamic sampling holds groups, which a checkpoint would not."""
        return not self._pool.rounds

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Sample, score and learn. ``outputs["rollouts"]`` has all ranks' answers, or is None if nothing was learnt."""
        with self._timing("step"), float32_by_default():
            rollouts = self._collect(batch)
            if rollouts:
                with self._timing("update"):
                    self._learn(rollouts)
            for model in (self.policy, *self._references):
                model.forget_features()
        if self.between_rollouts:
            results, self._tally = Tally.merged(self.ranks.gather(self._tally)).results(), Tally()
            self._log(results, on_progress_bar=["train/reward", "train/entropy"])
        return {"rollouts": rollouts or None}

    def _collect(self, batch: Batch) -> Rollouts | None:
        """Each rank samples, scores and measures its own prompts. Then all get all the answers."""
        prompts = self._prompts(batch, self._tally, "train")
        count = sum(self.ranks.gather(len(prompts)))
        self._empty_batches = 0 if count else self._empty_batches + 1
        if self._empty_batches >= self.trainer.num_training_batches:
            raise RecordError("Every training record was skipped. The warnings above give the cause for each.")
        if not count:
            return None
        own = self._sample(prompts)
        with self._timing("signals"):
            own = self._measure(self._pool.candidates(own) if self.dynamic_sampling else own)
        joined = self.ranks.join(own)
        rollouts = self._pool.add(joined, count) if self.dynamic_sampling else joined
        if rollouts and self._balances_reference:
            with self._timing("signals"):
                self._measure_reference(rollouts)
        return rollouts

    def _sample(self, prompts: Sequence[Prompt]) -> Rollouts:
        sampling = replace(self.sampling, seed=derive_seed(self.seed, self.global_step, len(self._pool.rounds)))
        with ExitStack() as serving:
            with self._timing("sample"):
                serving.enter_context(self.sampler.serving(self.policy, self.ranks))
                serving.enter_context(self.ranks.together())
                own = self.sampler(self.policy, prompts, sampling, self._signals)
                self.ranks.finish_passes()
            own._tally = self._tally
            with self._timing("reward"):
                self._score(own)
                for bonus in self.bonuses:
                    name = bonus.name + "_bonus" * (bonus.name in self.rewards.rewards)
                    own.rewards[name] = bonus(own, partial(self._ask_again, sampling))
                    own.reward = own.reward + own.rewards[name]
            if prompts:
                own.set_advantage(self.advantage(own.reward, own.group))
                tally_answers(self._tally, "train", own, self.rewards)
                tally_ties(self._tally, own)
        return own

    def _ask_again(self, sampling: Sampling, prompts: Sequence[Prompt], group_size: int) -> Rollouts:
        return self._score(self.sampler(self.policy, prompts, replace(sampling, group_size=group_size)))

    def _measure(self, own: Rollouts) -> Rollouts:
        """Take the signals: first the reference's, and then those of the policy as it is before it learns."""
        due = [s for s in self._signals.values() if not (self._balances_reference and s.name == ReferenceLogp.name)]
        for of_reference in (True, False):
            signals = [signal for signal in due if signal.needs_reference == of_reference]
            if any(self.ranks.gather(any(signal.name not in own.signals for signal in signals))):
                with self._running(of_reference) as model, self.ranks.together():
                    measure(signals, own, Models(model, self.ranks))
        return own

    @property
    def _balances_reference(self) -> bool:
        """Whether ``ref_logp`` is wanted, and by no other signal. Then it is taken last, by whichever rank has room."""
        read = {getattr(need, "name", need) for signal in self._signals.values() for need in signal.needs}
        return type(self._signals.get(ReferenceLogp.name)) is ReferenceLogp and ReferenceLogp.name not in read

    def _measure_reference(self, rollouts: Rollouts) -> None:
        logp, every = torch.zeros_like(rollouts.old_logp), torch.ones(len(rollouts), dtype=torch.bool)
        with self._running(True) as model:
            own = measure_share(logp, rollouts, every, model, self.ranks)
        self.ranks.fill_in(logp, rollouts.completion_mask, own)
        rollouts.signals[ReferenceLogp.name] = logp

    @contextmanager
    def _running(self, reference: bool) -> Iterator[Policy]:
        model = self._references[0] if reference and self._references else self.policy
        adapters = model.without_adapters() if reference and model is self.policy else nullcontext()
        with in_lockstep(model, self.ranks), adapters:
            yield model

    def _learn(self, rollouts: Rollouts) -> None:
        """Run the updates, and leave in the rollouts the credit that each answer last got."""
        self.rollouts, fresh = rollouts, rollouts.select(range(len(rollouts)))
        updates = self._plan_updates(rollouts)
        measured = self._measure_old_policy(fresh, updates)
        for number, rows in enumerate(updates):
            update = fresh.select(rows)
            update.step, update.progress = self.global_step, self.global_step / self.total_updates
            update.first_update = number == 0
            with self.ranks.together():
                self._assign_credit(update)
            ran = self._gradient.accumulate(update)
            self._step_optimizer()
            if update.first_update:
                fresh.old_logp[rows] = update.old_logp
                self.ranks.fill_in(fresh.old_logp, fresh.completion_mask, [*measured, *(rows[row] for row in ran)])
                rollouts.old_logp.copy_(fresh.old_logp)
            rollouts.token_advantage[rows], rollouts.loss_mask[rows] = update.token_advantage, update.loss_mask
        self.rollouts = None

    def _plan_updates(self, rollouts: Rollouts) -> list[list[int]]:
        """The rows of each update. A group is never split between updates."""
        groups = list(rollouts.groups().values())
        count = min(self.minibatches, len(groups))
        updates = [[row for rows in groups[first::count] for row in rows] for first in range(count)] * self.passes
        return updates[: int(max(1, min(len(updates), self.total_updates - self.global_step)))]

    def _measure_old_policy(self, rollouts: Rollouts, updates: list[list[int]]) -> list[int]:
        """Fill in ``old_logp`` for this rank's share of the later updates. Returns those rows."""
        # The first update sees that policy for itself, and an answer that the objective skips has no ratio to take.
        if not (later := {row for rows in updates[1:] for row in rows} - set(updates[0])):
            return []
        may_gain_credit = bool(self.credit or having("on_after_credit", self._callbacks))
        learning = (self.loss.objective.active(rollouts).any(dim=1) | may_gain_credit).cpu()
        wanted = learning & torch.tensor([row in later for row in range(len(rollouts))])
        with in_lockstep(self.policy, self.ranks):
            return measure_share(rollouts.old_logp, rollouts, wanted, self.policy, self.ranks)

    def _assign_credit(self, update: Rollouts) -> None:
        for rule in self.credit:
            credit = per_token(rule(update), update, f"What {type(rule).__name__} returns")
            update.token_advantage = credit.detach().float().where(update.completion_mask, 0)
        for callback in having("on_after_credit", self._callbacks):
            after_credit(callback, self, update)

    def _step_optimizer(self) -> None:
        optimizer: Any = self.optimizers()
        schedule: Any = self.lr_schedulers()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = clip_by_global_norm(weights, self.max_grad_norm, self.ranks)
        if not math.isfinite(norm):
            raise MMRLError(
                f"The gradient of update {self.global_step + 1} is not finite, so it was not applied. "
                "Check any credit rule or loss term of your own, or lower --model.learning_rate."
            )
        self._tally.mean("train/grad_norm", norm)
        self._tally.mean("train/learning_rate", optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        self.policy.version += 1

    def _timing(self, phase: str) -> AbstractContextManager[None]:
        return self._tally.timing(phase, self.device)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._callbacks: list[Any] = self.trainer.callbacks  # type: ignore[attr-defined]
            self._gradient = Gradient(self, replace(self.loss, terms=[*self.loss.terms, *CallbackTerm.of(self)]))
            self._signals = resolve(n for part in (*self.parts, *self._callbacks) for n in getattr(part, "needs", ()))
            check_parts(self, [*self._signals.values(), *self._gradient.live.values()])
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
            self._references = [self._load_policy(replace(self.policy_options, gradient_checkpointing=False), True)]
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
