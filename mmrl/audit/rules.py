"""Which credit rules an audit scores, and what each claims of a group."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import torch
from jaxtyping import Float
from torch import Tensor

import mmrl.credit
from mmrl.credit import TokenCredit
from mmrl.credit.gae import GAE
from mmrl.modules import GRPO
from mmrl.policy.adapters import FamilyAdapter
from mmrl.policy.paths.choice import choose_path
from mmrl.records.part import traits_of
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.branches import Branch
from mmrl.signals import Models, Signal
from mmrl.signals.builtin import measure, resolve
from mmrl.signals.teacher import TeacherLogp
from mmrl.training.checks import may_train_on
from mmrl.training.hooks import per_token
from mmrl.utils.errors import ConfigError, require

Rules = Sequence[TokenCredit] | Mapping[str, TokenCredit]
# Rules with a schedule act as at the end of a run of this many updates.
_STEP = 100


def choose_rules(module: GRPO, given: Rules | None) -> tuple[dict[str, TokenCredit], dict[str, str]]:
    """The rules by name. By default the module's own and each built-in one, with why any of them was left out."""
    if given is None:
        kinds = [getattr(mmrl.credit, name) for name in mmrl.credit.__all__]
        own = {type(rule) for rule in module.credit}
        rules = _named(
            [*module.credit, *(kind() for kind in kinds if kind not in own and not inspect.isabstract(kind))]
        )
    else:
        rules = dict(given) if isinstance(given, Mapping) else _named(given)
    left_out = {}
    for name, rule in rules.items():
        try:
            with warnings.catch_warnings(action="ignore" if given is None else None):  # of rules that nobody asked for
                _check(module, rule)
        except ConfigError as error:
            if given is not None:
                raise
            left_out[name] = str(error)
    return {name: rule for name, rule in rules.items() if name not in left_out}, left_out


def _named(rules: Sequence[TokenCredit]) -> dict[str, TokenCredit]:
    names = [type(rule).__name__ for rule in rules]
    return {
        name if names.count(name) == 1 else f"{name} {names[:place].count(name) + 1}": rule
        for place, (name, rule) in enumerate(zip(names, rules, strict=True))
    }


def signals_of(rule: TokenCredit) -> list[Signal]:
    return list(resolve(rule.needs).values())


def _check(module: GRPO, rule: TokenCredit) -> None:
    name, adapter = type(rule).__name__, module.preparer.adapter
    require(isinstance(rule, TokenCredit), f"{rule!r} is no credit rule. Give one such as PEPOCredit().")
    traits, signals, column = traits_of(rule), signals_of(rule), rule.needs_column
    parts: list[TokenCredit | Signal] = [rule, *signals]
    teachers = {each.teacher for each in signals if isinstance(each, TeacherLogp)}
    lacking = {
        "episodes, which an audit does not play": "reads_episodes" in traits,
        "a critic, which an audit does not load": isinstance(rule, GAE),
        "a teacher that the config lacks": teachers - {each.name for each in module.teachers.teachers},
        "a model on the packed path": "reads_attention" in traits
        and choose_path(adapter, module.policy_options.share_prefix)[0] != "packed",
        "a model that has an adapter": any(each.needs_adapter for each in parts)
        and not isinstance(adapter, FamilyAdapter),
        "a model that sees": any(each.needs_media for each in parts) and not adapter.reads_media,
        "records with images or videos": rule.needs_media
        and not may_train_on(module, lambda sample: sample.videos or (rule.needs_media == "any" and sample.images)),
        f"records with a {column!r} column": column and not may_train_on(module, lambda each: each.columns.get(column)),
    }
    for what, lacks in lacking.items():
        require(not lacks, f"{name} needs {what}.")
    rule.check(module)


def claim(
    rule: TokenCredit, group: Rollouts, models: Models, continued: Callable[[Sequence[Branch]], Rollouts]
) -> Float[Tensor, "batch token"]:
    """A rule's credit for one group by itself, so that no other record or rule can change it."""
    rule, own, signals = deepcopy(rule), group.select(range(len(group))), signals_of(rule)
    own.step, own.progress = _STEP, 1.0
    own.signals |= {each.name: each.from_branches(own, continued) for each in signals if hasattr(each, "from_branches")}
    measure(signals, own, models)
    for _ in range(2):  # a rule with a memory does nothing on its first rollout
        update = own.select(range(len(own)))
        rule.observe(update)
        credit = per_token(rule(update), update, f"What {type(rule).__name__} returns").float()
    credit = credit.where(update.loss_mask & update.completion_mask, 0)
    require(bool(torch.isfinite(credit).all()), f"{type(rule).__name__} gave credit that is NaN or infinite.")
    return credit.cpu()
