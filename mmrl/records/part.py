"""What credit rules, objectives, loss terms and the other parts of a method have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from mmrl.modules import GRPO
    from mmrl.signals import Signal


class Part:
    """Says what it needs, so that the loop provides it or refuses to start.

    Attributes:
        needs: The signals that it reads from ``rollouts.signals``, by name or as objects.
        needs_progress: Whether it reads ``rollouts.progress``, so that the run must have a set length.
        needs_media: What some training record must have for it to do anything: any medium, or a video.
        needs_adapter: Whether it works only on the model families that have an adapter.
    """

    needs: Sequence["str | Signal"] = ()
    needs_progress = False
    needs_media: Literal["any", "video"] | None = None
    needs_adapter = False

    def check(self, module: "GRPO") -> None:
        """Raise a ``ConfigError`` if it cannot work with the module's other options. No weights are loaded yet."""

    def state_dict(self) -> dict[str, Any]:
        """What it has learnt so far, as tensors and plain values. Checkpoints keep this."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take that up again."""
