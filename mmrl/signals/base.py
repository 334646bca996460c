"""The interface of a signal."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float
from torch import Tensor

from mmrl.policy.policy import Policy
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import ConfigError


@dataclass
class Models:
    """What a signal may use.

    Attributes:
        policy: The model that sampled the completions, or with ``needs_reference``, the reference model.
        ranks: For sums over the completions of all ranks.
        teachers: Those of the run, for a ``Comparison``.
    """

    policy: Policy
    ranks: Ranks = field(default_factory=Ranks)
    teachers: Any = None


class Signal(ABC):
    """A measure of each token. It is taken once for a rollout, before any update, and only if something needs it.

    Each rank measures its own completions, which are whole groups and may be none. Under FSDP a decoder layer's
    weights are whole only while it runs, and ranks must exchange through ``models.ranks`` alone, or they may deadlock.

    Attributes:
        name: Its key in ``Rollouts.signals``.
        needs: The signals that it reads, which are taken before it.
        needs_reference: Whether it runs the reference model.
        needs_adapter: Whether it works only on the model families that have an adapter.
        needs_media: Whether it measures something about images or videos, so that a text-only model is rejected.
    """

    name: str
    needs: Sequence["str | Signal"] = ()
    needs_reference = False
    needs_adapter = False
    needs_media = False

    @abstractmethod
    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        """Measure every token, with 0 on padding."""

    def with_gradient(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        """Measure a micro-batch for a loss that lists it as ``live``, always with the same forward passes."""
        raise ConfigError(f"The signal {self.name!r} has no gradient. List it in `needs`, and not in `live`.")
