"""Direct preference optimisation."""

from dataclasses import replace
from typing import Any

import torch

from mmrl.credit.base import TokenCredit, as_list
from mmrl.modules.training import TrainingModule
from mmrl.objectives import LossTerm
from mmrl.objectives.loss import Loss
from mmrl.policy.preparer import Preparer
from mmrl.preference.loss import DPOLoss
from mmrl.preference.pairs import BestAndWorst, Paired, PairMean
from mmrl.records.rollouts import Rollouts
from mmrl.sources import Sampled
from mmrl.training.batches import Batch
from mmrl.training.measure import running
from mmrl.training.precision import float32_by_default
from mmrl.utils.errors import require


class DPO(TrainingModule):
    """Makes each chosen response likelier than its rejected one, against the starting model. A pair shares its prompt.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        beta: The scale of the implicit reward. A higher one keeps the policy nearer the starting model.
        label_smoothing: The chance that a pair's sides are the wrong way round.
        group_size: Sample this many completions of each prompt, and pair the best with the worst by the rewards.
            Default: the records hold the pairs, and the rewards score validation alone.
        credit: Rules that weigh each token's log-ratio, applied in order.
        loss_terms: Further terms of the loss.
    """

    def __init__(
        self,
        model_name: str,
        *,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        group_size: int | None = None,
        credit: TokenCredit | list[TokenCredit] | None = None,
        loss_terms: list[LossTerm] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        require(group_size is None or group_size >= 2, f"group_size must be at least 2, or null; got {group_size}.")
        require(
            bool(group_size) or self.sampling.temperature == 1,
            "On the records' pairs DPO samples nothing, so temperature has no effect. For validation, set "
            "val_temperature.",
        )
        self.uses_rewards = bool(group_size)
        self.sampling.group_size = group_size or 1
        self.source = Sampled() if group_size else Paired()
        self.credit = [*[BestAndWorst()] * self.uses_rewards, *as_list(credit)]
        self.plain_loss = DPOLoss(beta, label_smoothing)
        self.loss = Loss(self.plain_loss, PairMean(), list(loss_terms or []))

    @property
    def preparer(self) -> Preparer:
        return super().preparer if self.uses_rewards else replace(super().preparer, responses="any")

    def _headlines(self) -> list[str]:
        return [super()._headlines()[0], "train/rewards/accuracies"]

    @torch.inference_mode(False)
    @torch.no_grad()
    @float32_by_default()
    def _evaluate(self, batch: Batch, stage: str) -> dict[str, Any]:
        outputs = super()._evaluate(batch, stage)
        prompts = outputs["rollouts"].prompts if outputs["rollouts"] else []
        if pairs := [prompt for prompt in prompts if prompt.responses and prompt.sample.is_pair]:
            self._evaluate_pairs(Paired().rollouts([each for each in pairs if not each.remote], self.policy), stage)
        return outputs

    def _evaluate_pairs(self, own: Rollouts, stage: str) -> None:
        self._load_reference()
        for name, of_reference in (("ref_logp", True), ("logp", False)):
            with running(self.policy, self._references, self.ranks, of_reference) as model:
                own.signals[name] = model.measure(own).logp
        measures = self.plain_loss.measures(own.signals["logp"], own)
        for name, values in (measures | {"loss": self.plain_loss.of_margins(measures["rewards/margins"])}).items():
            self._evaluator.tally.mean(f"{stage}/{name}", values)
        for model in (self.policy, *self._references):
            model.forget_features()
