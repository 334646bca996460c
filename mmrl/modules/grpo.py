"""GRPO, of which each paper's method is a subclass."""

from typing import Any

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus
from mmrl.credit.base import TokenCredit, as_list
from mmrl.modules.training import TrainingModule
from mmrl.objectives import (
    Aggregation,
    ClippedObjective,
    Correction,
    LossTerm,
    Objective,
    TokenMean,
    TruncatedCorrection,
)
from mmrl.objectives.loss import Loss
from mmrl.objectives.terms import ReferenceKL
from mmrl.sources import Sampled, Source
from mmrl.teachers.teacher import Teacher, as_teacher
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.utils.errors import at_least_one, not_negative, require


class GRPO(TrainingModule):
    """Group relative policy optimisation: sample a group of completions per prompt, and move toward the better ones.

    One batch of prompts gives one rollout, which feeds ``minibatches * passes`` updates. A step is an update.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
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
        teacher: A model's name or a ``Teacher``, for the credit rules and loss terms that read one.
        minibatches: A rollout's prompts are split into this many updates.
        passes: Epochs over each rollout.
    """

    # How the KL estimate is bounded: the size of its log-ratio, and its value. Papers differ here.
    _kl_bounds: tuple[float, float | None] = (20.0, 10.0)
    # What applies if neither the config nor the objective names one.
    _advantage: GroupAdvantage = GroupAdvantage()
    _aggregation: Aggregation = TokenMean()
    _least_group = 2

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
        teacher: Teacher | str | None = None,
        minibatches: int = 1,
        passes: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name, **kwargs)
        require(
            group_size >= self._least_group,
            f"group_size must be at least {self._least_group}, or there is nothing to compare; got {group_size}.",
        )
        at_least_one(minibatches=minibatches, passes=passes, max_sampling_rounds=max_sampling_rounds)
        not_negative(kl_coef=kl_coef)
        self.sampling.group_size = group_size
        self.source = source or Sampled()
        self.bonuses = list(bonuses or [])
        self.dynamic_sampling = dynamic_sampling
        objective = objective or ClippedObjective()
        self.advantage = advantage or objective.advantage or self._advantage
        self.credit = as_list(credit)
        if self.source.samples_ahead and not (correction or objective.anchored_on_sampler):
            correction = TruncatedCorrection()
        kl = [ReferenceKL(kl_coef, *self._kl_bounds)] if kl_coef else []
        terms = [*kl, *(loss_terms or [])]
        self.loss = Loss(objective, aggregation or objective.aggregation or self._aggregation, terms, correction)
        self.teacher = None if teacher is None else as_teacher(teacher)
        self.minibatches = minibatches
        self.passes = passes
        self._pool = GroupPool(max_sampling_rounds)
