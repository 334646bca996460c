"""The conditions that several rules put on the other options of a run."""

from typing import TYPE_CHECKING

from mmrl.advantages import GroupAdvantage
from mmrl.credit.base import TokenCredit
from mmrl.policy.adapters import ADAPTERS, FamilyAdapter
from mmrl.training.data_checks import may_train_on
from mmrl.utils.errors import require

if TYPE_CHECKING:
    from mmrl.modules import GRPO


def require_first(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule that replaces the advantage, and so would undo the rules before it."""
    name, first = type(rule).__name__, module.credit[0]
    require(
        first is rule,
        f"{name} replaces the advantage, so {type(first).__name__} before it would have no effect. List {name} first "
        "in --model.credit, under --model GRPO, and use only one such rule.",
    )


def require_z_score(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule whose formula takes the place of the group's z-score, or adds to it."""
    given = type(module.advantage)
    require(
        given is GroupAdvantage,
        f"{type(rule).__name__} has its own formula for comparing answers, which cannot follow {given.__name__}. "
        "Set --model.advantage GroupAdvantage.",
    )


def require_no_bonuses(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule that does not read the summed reward."""
    require(
        not module.bonuses,
        f"{type(rule).__name__} makes its own reward, so bonuses would have no effect. Take --model.bonuses out.",
    )


def require_verdicts(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule that reads ``rollouts.correct``."""
    require(
        bool(module.rewards.judges),
        f"{type(rule).__name__} must know which answers are right, and no reward judges that. Add one to "
        "--model.rewards, such as ExactAnswer, or name one in --model.pass_reward.",
    )


def require_tied_groups(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule that learns from groups whose accuracies tie."""
    require(
        not module.dynamic_sampling,
        f"{type(rule).__name__} learns from groups whose accuracies tie, and dynamic sampling drops those. "
        "Set --model.dynamic_sampling false.",
    )


def require_adapter(rule: TokenCredit, module: "GRPO", doing: str) -> None:
    """For a rule whose signal must know the model's family."""
    adapter = module.preparer.adapter
    require(
        isinstance(adapter, FamilyAdapter),
        f"{type(rule).__name__} {doing}, which mmrl cannot do for {adapter.config.model_type} models. "
        f"Use one of {', '.join(ADAPTERS)}, or another rule.",
    )


def require_shared_prefix(rule: TokenCredit, module: "GRPO") -> None:
    """For a rule whose signal reads attention."""
    require_adapter(rule, module, "reads attention")
    require(
        module.policy_options.share_prefix is not False,
        f"{type(rule).__name__} reads attention, which only the shared-prefix path shows. "
        "Take --model.share_prefix false out.",
    )


def require_column(rule: TokenCredit, module: "GRPO", column: str) -> None:
    """For a rule that acts only on the records that fill a column."""
    require(
        may_train_on(module, lambda sample: sample.columns.get(column)),
        f"{type(rule).__name__} acts on records with a {column!r} column, and the training records have none. "
        "Add it, or name yours in the rule's `column`.",
    )
