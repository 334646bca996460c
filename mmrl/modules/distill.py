"""On-policy distillation: the policy samples, and a teacher scores each of its tokens."""

from typing import Any, Literal

from mmrl.credit.base import TokenCredit, as_list
from mmrl.distillation import Distillation, OPDCredit, TeacherDivergence
from mmrl.distillation.base import ConstantAdvantage, OnlyTaught, Weighted
from mmrl.modules.grpo import GRPO
from mmrl.objectives import Aggregation, LossTerm, Objective
from mmrl.records.part import Part, traits_of
from mmrl.teachers.teacher import Teacher, as_teacher
from mmrl.utils.errors import require

Form = Literal["sampled", "forward_kl", "reverse_kl", "jsd"]
_BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}


class Distill(GRPO):
    """Moves the policy toward a teacher, on its own completions. It needs no reward and no group.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        teacher: A model's name, or a ``Teacher``, which may also be the policy itself with a better view.
        method: sampled, which reads the sampled tokens alone; forward_kl, reverse_kl or jsd, over the whole vocabulary;
            or a class of ``mmrl.distillation``.
        use_rewards: Add GRPO's loss on the rewards. Otherwise they score validation, and are not learnt from.
        group_size: Completions per prompt. Default: 1, or 8 where the rewards are read in training.
        credit: Rules that weigh each token. Beside a reward, a divergence is not weighed, and the reward's loss is.
        objective: The loss of each token's advantage. Default: the method's own, or else ClippedObjective.
        aggregation: How tokens are averaged. Default: the method's own, or else TokenMean.
        loss_terms: Further terms of the loss.
    """

    def __init__(
        self,
        model_name: str,
        *,
        teacher: Teacher | str | None = None,
        method: Distillation | Form = "reverse_kl",
        use_rewards: bool = False,
        group_size: int | None = None,
        credit: TokenCredit | list[TokenCredit] | None = None,
        objective: Objective | None = None,
        aggregation: Aggregation | None = None,
        loss_terms: list[LossTerm] | None = None,
        **kwargs: Any,
    ) -> None:
        self.method = method = _as_method(method)
        teacher, rules, terms = teacher and as_teacher(teacher), as_list(credit), list(loss_terms or [])
        require(
            not (use_rewards and "replaces_advantage" in traits_of(method)),
            f"{type(method).__name__} reads the rewards itself and replaces their advantage, so use_rewards would have "
            "no effect. Take --model.use_rewards out.",
        )
        if not use_rewards:
            _reject_what_needs_a_reward([*rules, *filter(None, [objective, aggregation])], kwargs)
            kwargs["advantage"] = ConstantAdvantage(float(isinstance(method, LossTerm)))
            rules = [*[OnlyTaught()] * (not method.learns_without_teacher), *rules]
        if isinstance(method, TokenCredit):
            rules.insert(0, method)
        elif isinstance(method, LossTerm) and use_rewards:
            terms.insert(0, method)
        elif isinstance(method, LossTerm):
            require(
                objective is None,
                f"Without a reward, {type(method).__name__} is the whole loss, so {type(objective).__name__} would "
                "have no effect. Set --model.method sampled or --model.use_rewards true.",
            )
            objective = Weighted(method)
        judged = any("reads_correct" in traits_of(each) for each in rules) or (teacher and teacher.reads_correct)
        self.uses_rewards = use_rewards or bool(judged)
        self._least_group = 1 + use_rewards
        super().__init__(
            model_name,
            teacher=teacher,
            group_size=(8 if self.uses_rewards else 1) if group_size is None else group_size,
            credit=rules,
            objective=objective or method.objective,
            aggregation=aggregation or method.aggregation,
            loss_terms=terms,
            **kwargs,
        )

    @property
    def parts(self) -> list[Part]:
        parts = super().parts
        return parts if self.method in parts else [*parts, self.method]

    def _headlines(self) -> list[str]:
        return [*super()._headlines(), "train/teacher_gap"]


def _as_method(method: Distillation | Form) -> Distillation:
    if isinstance(method, str) and method in (*_BETAS, "sampled"):
        return OPDCredit() if method == "sampled" else TeacherDivergence(_BETAS[method])
    require(
        isinstance(method, Distillation) and isinstance(method, TokenCredit | LossTerm),
        f"method must be sampled, forward_kl, reverse_kl, jsd or a method of mmrl.distillation, got {method!r}.",
    )
    return method  # type: ignore[return-value]


def _reject_what_needs_a_reward(parts: list[Part], options: dict[str, Any]) -> None:
    of_rewards = {
        "assumes_z_score",
        "learns_from_ties",
        "makes_own_reward",
        "reads_reward",
        "replaces_advantage",
        "sorts_by_reward",
    }
    needing = [name for name in ("advantage", "bonuses", "dynamic_sampling") if options.get(name)]
    needing += [type(each).__name__ for each in parts if traits_of(each) & of_rewards]
    require(
        not needing,
        f"{' and '.join(needing)} would act on the rewards, which Distill does not learn from. Set --model.use_rewards "
        "true, or do without.",
    )
