"""What the sources that wrap another have in common."""

from collections.abc import Sequence
from dataclasses import replace

from mmrl.records.part import Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.sources.base import Draw, Request, Source
from mmrl.sources.sampled import Sampled
from mmrl.utils.errors import require


class Wrapper(Source):
    """Has another source make a part of each group, and adds completions of its own kind."""

    traits: Traits = ("single_turn",)
    _is_strategy = True

    def __init__(self, source: Source | None) -> None:
        self.source = source or Sampled()
        require(
            not any(type(each) is type(self) for each in self.source._chain()),
            f"{type(self).__name__} is within itself in --model.source. Use it once.",
        )

    def _chain(self) -> list[Source]:
        return [*self.source._chain(), self]

    def _check_share(self, share: float, module: Run) -> None:
        require(
            module.sampling.group_size > 1 or share in (0, 1),
            f"{type(self).__name__} takes a share of each group, and a group has one completion. "
            "Raise --model.group_size.",
        )

    def _inner(
        self, prompts: Sequence[Prompt], draw: Draw, taken: Sequence[int], beside: Sequence[Request] = ()
    ) -> Rollouts:
        """The wrapped source's part: of each prompt's group, all but ``taken``. And then the further requests."""
        sizes = [draw.sampling.group_size - count for count in taken]
        if type(self.source) is Sampled:  # so that requests of one size are decoded together
            return draw.generate([*(Request(p, size) for p, size in zip(prompts, sizes, strict=True) if size), *beside])
        parts = [
            self.source([p for p, own in zip(prompts, sizes, strict=True) if own == size], draw.with_group_size(size))
            for size in sorted(set(sizes) - {0})
        ]
        return draw.join([*parts, draw.generate(beside)], prompts)


def share_of_group(share: float, draw: Draw) -> int:
    """A number of completions. Any share above 0 has one, and any below 1 leaves one."""
    size = draw.sampling.group_size
    return min(max(round(share * size), int(share > 0)), size - (share < 1))


def of_kind(rollouts: Rollouts, kind: str) -> Rollouts:
    """The same completions, all of this kind."""
    return replace(rollouts, kinds=[kind] * len(rollouts))
