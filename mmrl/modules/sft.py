"""Supervised fine-tuning, the warm start of RL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image

from mmrl.modules.training import TrainingModule
from mmrl.objectives import LossTerm, TokenMean
from mmrl.objectives.likelihood import CrossEntropy
from mmrl.objectives.loss import Loss
from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.scaling.lockstep import in_lockstep
from mmrl.sources import Recorded
from mmrl.training.batches import Batch
from mmrl.training.precision import float32_by_default
from mmrl.utils.errors import RecordError, require


def _only_rejected(sample: Sample) -> bool:
    return {response.score for response in sample.responses} == {0}


class _Demonstrations(Preparer):
    """Unpaired preferences hold responses that are there as bad examples, which must not be learnt."""

    def __call__(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip] = ()) -> Prompt:
        if _only_rejected(sample):
            raise RecordError(
                f"{sample.where}: its label is false, so its response is not one to learn. Take such records out, "
                "or leave them out with --data.on_bad_record skip."
            )
        return super().__call__(sample, images, clips)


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

    @property
    def train_preparer(self) -> Preparer:
        return _Demonstrations(**vars(super().train_preparer))

    @torch.inference_mode(False)
    @torch.no_grad()
    @float32_by_default()
    def _evaluate(self, batch: Batch, stage: str) -> dict[str, Any]:
        outputs = super()._evaluate(batch, stage)
        prompts = outputs["rollouts"].prompts if outputs["rollouts"] else []
        if prompts := [prompt for prompt in prompts if prompt.responses and not _only_rejected(prompt.sample)]:
            own = self.source.rollouts([prompt for prompt in prompts if not prompt.remote], self.policy)
            with in_lockstep(self.policy, self.ranks):
                self._evaluator.tally.mean(f"{stage}/loss", -self.policy.measure(own).logp[own.completion_mask])
            self.policy.forget_features()
        return outputs
