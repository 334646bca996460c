"""Supervised fine-tuning, the warm start of RL."""

from dataclasses import replace
from typing import Any

import torch

from mmrl.modules.training import TrainingModule
from mmrl.objectives import LossTerm, TokenMean
from mmrl.objectives.likelihood import CrossEntropy
from mmrl.objectives.loss import Loss
from mmrl.policy.preparer import Preparer
from mmrl.scaling.lockstep import in_lockstep
from mmrl.sources import Recorded
from mmrl.training.collect import Batch
from mmrl.training.precision import float32_by_default
from mmrl.utils.errors import require


class SFT(TrainingModule):
    """Cross-entropy on each record's response, averaged over the batch's response tokens.

    Rewards and sampling serve validation alone, which also logs ``val/loss`` on the records that have a response.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        learning_rate: The learning rate after warm-up.
        loss_terms: Further terms of the loss.
    """

    source: Recorded
    uses_rewards = False

    def __init__(
        self, model_name: str, *, learning_rate: float = 2e-5, loss_terms: list[LossTerm] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model_name, learning_rate=learning_rate, **kwargs)
        require(
            self.sampling.temperature == 1,
            "SFT samples nothing in training, so temperature has no effect. For validation, set val_temperature.",
        )
        self.source = Recorded()
        self.loss = Loss(CrossEntropy(), TokenMean(), list(loss_terms or []))

    @property
    def preparer(self) -> Preparer:
        return replace(super().preparer, responses="any")

    @torch.inference_mode(False)
    @torch.no_grad()
    @float32_by_default()
    def _evaluate(self, batch: Batch, stage: str) -> dict[str, Any]:
        outputs = super()._evaluate(batch, stage)
        if (sampled := outputs["rollouts"]) and any(prompt.responses for prompt in sampled.prompts):
            own = self.source.rollouts([prompt for prompt in sampled.prompts if not prompt.remote], self.policy)
            with in_lockstep(self.policy, self.ranks):
                self._evaluator.tally.mean(f"{stage}/loss", -self.policy.measure(own).logp[own.completion_mask])
            self.policy.forget_features()
        return outputs
