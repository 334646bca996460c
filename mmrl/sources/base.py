"""The interface of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from mmrl.records.part import Part, traits_of
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.sources.draw import Draw, Request

__all__ = ["Draw", "Request", "Source"]


class Source(Part, ABC):
    """Makes the completions that a step learns from. Validation uses the sampler directly."""

    responses: Literal["required", "pair"] = "required"  # what a record must hold, if the source is recorded
    _is_strategy = False  # so that it keeps its hooks within a user's source, which need not pass them on

    @property
    def recorded(self) -> bool:
        """Whether the records hold the completions, so that training needs no sampler."""
        return "gives_responses" in traits_of(self)

    @property
    def samples_ahead(self) -> bool:
        """Whether it wants each batch's prompts a step early."""
        return any("samples_ahead" in traits_of(source) for source in self._chain())

    @abstractmethod
    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        """Completions for this rank's prompts, of which there may be none. The rewards score them afterwards."""

    def after_advantages(self, rollouts: Rollouts, draw: Draw) -> None:
        """Change the advantages or the loss mask of this rank's completions. The sampler has stopped by now."""

    def _chain(self) -> list["Source"]:
        """The sources within this one, from the innermost, and then itself."""
        inner = [each for each in vars(self).values() if isinstance(each, Source) and each._is_strategy]
        return [*(source for each in inner for source in each._chain()), self]

    def _needs_records(self) -> tuple[Callable[[Sample], object], str] | None:
        """What some training record must be like for it to act, and the error if none is."""
        return None

    def _serving(self, draw: Draw) -> AbstractContextManager[None]:
        """Every rank is within this while the step samples."""
        return nullcontext()
