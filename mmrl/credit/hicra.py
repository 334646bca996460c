"""HICRA's credit: planning tokens are reinforced more and penalised less."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.signals.text import PhraseMask
from mmrl.utils.errors import require

PLANNING_PHRASES = (
    "alternatively",
    "another approach",
    "break this down",
    "but wait",
    "double-check",
    "first, i need to",
    "let me check",
    "let me reconsider",
    "let me try",
    "let me verify",
    "let's assume",
    "let's start by",
    "look again at",
    "look more closely",
    "the key idea",
    "we need to find",
)


class HICRACredit(TokenCredit):
    """``A + strength |A|`` on the tokens of a planning phrase. It takes no statistics.

    This follows third-party code. The default phrases are our own short list, in English, and not the paper's, which
    was mined from a model's completions. ``train/planning_tokens`` shows whether they suit your model.

    Args:
        strength: The share of the advantage's size that such a token gains.
        phrases: They match as whole words, whatever their case and spacing.
    """

    def __init__(self, strength: float = 0.2, phrases: list[str] | None = None) -> None:
        require(strength > 0, f"strength must be positive, got {strength}. Try 0.2.")
        require(
            phrases is None or (not isinstance(phrases, str) and bool(phrases) and all(map(str.strip, phrases))),
            f"phrases must be a list of phrases, none of them blank; got {phrases!r}. Try ['let me check'].",
        )
        self.strength = strength
        self.needs = (PhraseMask(phrases or PLANNING_PHRASES),)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        planning = rollouts.signals[PhraseMask.name] > 0
        rollouts.log("planning_tokens", planning[rollouts.completion_mask])
        return rollouts.token_advantage + self.strength * rollouts.token_advantage.abs() * planning
