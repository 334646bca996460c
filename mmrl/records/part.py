"""What credit rules, objectives, loss terms and the other parts of a method have in common."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.utils.arguments import KeepsArguments

# What a part or a callback may say of itself. ``mmrl.training.conflicts`` knows which of them cannot go together.
Trait = Literal[
    "adds_reward",
    "assumes_token_mean",
    "assumes_z_score",
    "corrects_sampler",
    "decodes_natively",
    "drops_truncated",
    "edits_prompt",
    "forks_cache",
    "gives_responses",
    "ignores_rewards",
    "learns_from_responses",
    "learns_from_ties",
    "learns_from_truncated",
    "lowers_entropy",
    "makes_own_reward",
    "penalises_kl",
    "raises_entropy",
    "reads_attention",
    "reads_correct",
    "reads_episodes",
    "reads_reward",
    "replaces_advantage",
    "replaces_policy_loss",
    "samples_after_rewards",
    "samples_ahead",
    "saves_at_end",
    "sets_advantage",
    "shapes_policy_loss",
    "single_turn",
    "sorts_by_reward",
    "spares_tokens_kl",
]
Traits = tuple[Trait, ...]


class Run(Protocol):
    """What a part may read of the LightningModule at start-up. A rollout feeds ``minibatches * passes`` updates."""

    sampling: Sampling
    minibatches: int
    passes: int
    max_turns: int

    @property
    def parts(self) -> Sequence["Part"]:
        """All that makes up the method."""

    @property
    def advantage(self) -> Any:
        """The ``GroupAdvantage``."""

    @property
    def rewards(self) -> Any:
        """The ``RewardSet``, whose ``rewards`` has each by name."""

    @property
    def preparer(self) -> Any:
        """Its ``adapter`` has the model's config and tokenizer."""

    @property
    def trainer(self) -> Any:
        """Lightning's."""


class Part(KeepsArguments):
    """Says what it needs and what it does, so that the loop provides for it or does not start.

    Attributes:
        needs: The signals that it reads from ``rollouts.signals``, by name or as ``Signal`` objects.
        needs_progress: Whether it reads ``rollouts.progress``, so that the run must have a set length.
        needs_media: What some training record must have for it to act: any image or video, or a video.
        needs_column: Likewise, a column.
        needs_adapter: Whether it works only on the model families that have an adapter.
        traits: They add to those of its base classes.
    """

    needs: Sequence[Any] = ()
    needs_progress = False
    needs_media: Literal["any", "video"] | None = None
    needs_column: str | None = None
    needs_adapter = False
    traits: Traits = ()

    def check(self, module: Run) -> None:
        """Raise a ``ConfigError`` if it cannot work with the module's other options. No weights are loaded yet."""

    def observe(self, rollouts: Rollouts) -> None:
        """See each scored rollout, whole and on every rank, before its updates. State for later steps goes here."""

    def state_dict(self) -> dict[str, Any]:
        """Its state, as tensors and plain values, for checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore that state."""


def traits_of(part: object) -> set[Trait]:
    """Those of a part or a callback, of its class and of its base classes."""
    declared = [vars(each).get("traits") for each in (part, *type(part).__mro__)]
    return {trait for traits in declared if isinstance(traits, tuple) for trait in traits}
