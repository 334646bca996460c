"""NoisyRollout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mmrl.records.part import Run
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.signals import ShuffledFrames, View
from mmrl.sources.base import Draw, Request, Source
from mmrl.sources.wrapper import Wrapper, share_of_group
from mmrl.utils.errors import not_negative, require

_LEVELS = 1000


@dataclass
class DiffusionNoise(View):
    """Each image and frame as a diffusion process has it after ``level`` of its 1,000 steps."""

    level: int

    name = "noisy"

    @property
    def kept(self) -> float:
        """The share of the variance that is the image's."""
        rates = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, _LEVELS, dtype=torch.float64).sigmoid()
        return float((1 - rates[: self.level + 1]).prod())

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        return replace(prompt, media=[self._noisy(each, stream) for each in prompt.media]) if prompt.media else prompt

    def _noisy(self, medium: Medium, stream: torch.Generator) -> Medium:
        noise, kept = torch.randn(medium.pixels.shape, generator=stream, dtype=torch.float32), self.kept
        mixed = noise.mul_(255 * math.sqrt(1 - kept)).add_(medium.pixels, alpha=math.sqrt(kept))
        return medium.altered(mixed.clamp_(0, 255).round_().to(torch.uint8))


class NoisyRollout(Wrapper):
    """Samples a part of each group from a noisy copy of the media, and trains all of it on the clean ones.

    The noisy completions are rescored: one pass under the clean prompt gives their log-probs, so their ratios start at
    1. As in the authors' code, nothing corrects for the noise. Video frames and other views are mmrl's additions.

    Args:
        source: Makes the clean part. Default: Sampled.
        share: Of each group, the part that is noisy.
        level: The noise at the start, as a step of diffusion from 0 (none) to 999.
        midpoint: The step by which it has faded to half.
        steepness: How fast it fades, over the length of the run.
        view: Another change in the place of the noise, such as ShuffledFrames. It is used until the level is 0.
    """

    needs_progress = True

    def __init__(
        self,
        source: Source | None = None,
        share: float = 0.5,
        level: int = 500,
        midpoint: int = 40,
        steepness: float = 30.0,
        view: View | None = None,
    ) -> None:
        super().__init__(source)
        require(0 <= share <= 1, f"share must be from 0 to 1, got {share}. Try 0.5.")
        require(0 <= level < _LEVELS, f"level must be from 0 to {_LEVELS - 1}, got {level}. Try 500.")
        not_negative(midpoint=midpoint, steepness=steepness)
        require(
            not (view and view.per_answer),
            "NoisyRollout samples a prompt's noisy completions from one copy. Set its view's per_answer false.",
        )
        self.share = share
        self.level = level
        self.midpoint = midpoint
        self.steepness = steepness
        self.view = view
        self.needs_media = "video" if isinstance(view, ShuffledFrames) else "any"

    def check(self, module: Run) -> None:
        self._check_share(self.share, module)

    def level_at(self, step: int, total: float) -> int:
        """The noise of one step."""
        return math.floor(self.level * (1 - math.tanh(self.steepness * (step - self.midpoint) / total / 2)) / 2)

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        level, count = self.level_at(draw.step, draw._host.total_updates), share_of_group(self.share, draw)
        draw._host.tally.mean("train/noise_level", level)
        if not (level and count):
            return self.source(prompts, draw)
        view = self.view or DiffusionNoise(level)
        copies = [view.prompt_of(prompt, draw.sampling.seed) for prompt in prompts]
        clean = {id(copy): prompt for copy, prompt in zip(copies, prompts, strict=True) if copy is not prompt}
        requests = [Request(copy, count) for copy in copies if id(copy) in clean]
        found = self._inner(prompts, draw, [count * (id(copy) in clean) for copy in copies], requests)
        noisy = [id(found.prompts[index]) in clean for index in found.group.tolist()]
        found.kinds = ["noisy" if is_noisy else kind for is_noisy, kind in zip(noisy, found.kinds, strict=True)]
        found.rescored = found.rescored | found.rescored.new_tensor(noisy)
        found.prompts = [clean.get(id(prompt), prompt) for prompt in found.prompts]
        return draw.join([found], prompts)
