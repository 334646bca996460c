"""PPO with a critic."""

from dataclasses import replace
from typing import Any, Literal

import torch

from mmrl.credit.base import TokenCredit, as_list
from mmrl.credit.gae import GAE, Unit
from mmrl.modules.grpo import GRPO
from mmrl.policy.paths.choice import choose_path
from mmrl.policy.policy import Policy
from mmrl.records.part import traits_of
from mmrl.records.rollouts import Rollouts
from mmrl.training.critic import Critic, Stored
from mmrl.utils.errors import at_least_one, not_negative, positive, require

_NEED_A_GROUP = {"assumes_z_score", "sorts_by_reward"}


class PPO(GRPO):
    """Takes advantages from a critic by GAE, so that it needs no group and learns from tied ones.

    The critic is a second copy of the starting model, or with LoRA a second adapter, whose vision encoder and
    embeddings are frozen. It is in checkpoints, and not in exports.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        group_size: Completions per prompt.
        gamma: The discount for each unit.
        lam: GAE's lambda. adaptive is 1 - 1 / (1.5 L), for a completion of L units.
        gae_unit: A turn, or a span of this many tokens within a turn.
        whiten: Give the rollout's advantages a mean of 0 and a standard deviation of 1.
        critic_learning_rate: That of its own AdamW.
        critic_updates: For each update of the policy.
        critic_warmup_steps: The first steps, in which the policy is frozen.
        value_clip: How far a value may move within a rollout before it stops learning.
        credit: Further rules, applied to GAE's advantage.
    """

    _least_group = 1

    def __init__(
        self,
        model_name: str,
        *,
        group_size: int = 1,
        gamma: float = 1.0,
        lam: float | Literal["adaptive"] = 1.0,
        gae_unit: Unit = 1,
        whiten: bool = True,
        critic_learning_rate: float = 1e-5,
        critic_updates: int = 1,
        critic_warmup_steps: int = 0,
        value_clip: float = 0.5,
        credit: TokenCredit | list[TokenCredit] | None = None,
        **kwargs: Any,
    ) -> None:
        self.gae = GAE(gamma, lam, gae_unit, whiten)
        super().__init__(model_name, group_size=group_size, credit=[self.gae, *as_list(credit)], **kwargs)
        not_negative(critic_learning_rate=critic_learning_rate, critic_warmup_steps=critic_warmup_steps)
        at_least_one(critic_updates=critic_updates)
        positive(value_clip=value_clip)
        needing = [type(part).__name__ for part in self.parts if traits_of(part) & _NEED_A_GROUP]
        needing += ["advantage"] * bool(kwargs.get("advantage"))
        require(
            not needing,
            f"{' and '.join(needing)} would compare a group's rewards, and {type(self).__name__} takes its advantages "
            "from a critic. Do without, or use --model GRPO.",
        )
        self.critic_learning_rate = critic_learning_rate
        self.critic_updates = critic_updates
        self.critic_warmup_steps = critic_warmup_steps
        self.value_clip = value_clip
        self.critic: Critic | None = None
        self._stored_critic: Stored = {}

    def setup(self, stage: str) -> None:
        path, reason = choose_path(self.preparer.adapter, self.policy_options.share_prefix)
        require(
            stage != "fit" or path != "plain",
            f"A critic reads the last hidden states, which the plain path does not give, and this run takes that since "
            f"{reason}. Use a model with an adapter, without --model.share_prefix false.",
        )
        super().setup(stage)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.critic is None:
            options = replace(self.policy_options, freeze_vision=True, freeze_embeddings=True, seed=self.seed)
            model = self._load(self._reference_origin(), self.preparer.adapter, options, self._weight_dtype, False)
            model = model if model.sharded else model.to(self.device)
            model.share_with(self.policy)
            self._freeze_critic(model)
            self.critic = Critic(model, self.ranks, self.critic_learning_rate, self.value_clip, self.max_grad_norm)

    def _freeze_critic(self, model: Policy) -> None:
        """For a subclass that trains less of it."""

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.critic and self._stored_critic:
            self.critic.restore(self._stored_critic)
        self._stored_critic = {}

    def _learn(self, rollouts: Rollouts) -> None:
        assert self.critic is not None
        rollouts.signals["value"] = self.critic.measure(rollouts)
        self.gae.estimate(rollouts)
        values, counted = self.gae.values_of(rollouts.signals["value"], rollouts)
        if (target := rollouts.signals["return"][counted]).numel() > 1:
            rollouts.log("value", values[counted])
            explained = 1 - (target - values[counted]).var() / target.var()
            rollouts.log("explained_variance", explained.where(explained.isfinite(), torch.nan))
        super()._learn(rollouts)
        self.critic.model.forget_features()

    def _update(self, update: Rollouts) -> None:
        assert self.critic is not None
        for _ in range(self.critic_updates):
            self.critic.update(update, self.gae)
        if self.global_step >= self.critic_warmup_steps:
            super()._update(update)
        else:
            self._updater.credit(update)
            self._updater.skip(self.optimizers(), self._schedule)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if critic := self._stored_critic or (self.critic and self.critic.state()):
            checkpoint["mmrl"]["critic"] = {kind: dict(tensors) for kind, tensors in critic.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._stored_critic = checkpoint["mmrl"].get("critic", {})
