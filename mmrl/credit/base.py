"""The interface of a credit rule."""

from abc import ABC, abstractmethod

from jaxtyping import Float
from torch import Tensor

from mmrl.records.part import Part, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class TokenCredit(Part, ABC):
    """Gives each token its advantage: tensors in, tensors out, and no model.

    A rule sees all the completions of an update, from all ranks, before they are split into micro-batches. Rules run
    in the order listed. One that starts from ``rollouts.token_advantage`` builds on those before it. One that takes
    tokens out of the loss and its divisor also narrows ``rollouts.loss_mask``.
    """

    traits: Traits = ("shapes_policy_loss",)

    @abstractmethod
    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The advantage of each token."""


def as_list(credit: TokenCredit | list[TokenCredit] | None) -> list[TokenCredit]:
    """The ``credit`` option takes one rule or several."""
    return [credit] if isinstance(credit, TokenCredit) else list(credit or [])


def chained(own: TokenCredit, credit: TokenCredit | list[TokenCredit] | None) -> list[TokenCredit]:
    """A method's own rule, and then the listed ones. One of its kind may follow only to read another reward."""
    rules, reward = as_list(credit), getattr(own, "reward", None)
    require(
        not any(type(rule) is type(own) and getattr(rule, "reward", None) == reward for rule in rules),
        f"{type(own).__name__} would be applied twice, since --model has it already. Take it out of --model.credit, "
        "or list it under --model GRPO.",
    )
    return [own, *rules]
