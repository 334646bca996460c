"""The default source."""

from collections.abc import Sequence

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.sources.base import Draw, Request, Source


class Sampled(Source):
    """``group_size`` completions of each prompt, from the policy as it is."""

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        return draw.generate([Request(prompt, draw.sampling.group_size) for prompt in prompts])
