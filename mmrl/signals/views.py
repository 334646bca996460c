"""Views: the same prompt with something changed, under which a completion can be scored again."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch

from mmrl.records.insert import Insert
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.seeds import generator


class View(ABC):
    """Changes a copy of a prompt.

    Attributes:
        name: Its signals are named ``logp_<name>`` and ``kl_<name>``.
        per_answer: Whether each completion gets its own change, so that they cannot share one prefill.
        alters_media: Whether it acts on images or videos, so that it is of no use with a text-only model.
    """

    name: str
    per_answer = False
    alters_media = True

    @abstractmethod
    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        """The changed prompt, or the same object if there is nothing to change. Use no other RNG than ``stream``."""

    def prompt_of(self, prompt: Prompt, seed: int, answer: str = "") -> Prompt:
        """The change for one step, which does not depend on what else is in the batch."""
        return self(prompt, generator(seed, self.name, prompt.seed, answer))

    def insert_of(self, insert: Insert, seed: int, answer: str = "") -> Insert:
        """Likewise for an observation. A view of media changes those that a tool returned, as it does a prompt's."""
        if not (self.alters_media and insert.context.media):
            return insert
        context = self.prompt_of(insert.context, seed, answer)
        return insert if context is insert.context else replace(insert, context=context)

    def apply(self, rollouts: Rollouts) -> Rollouts:
        """The same completions, after changed prompts and observations."""
        seed, lengths = rollouts.sampling.seed, rollouts.lengths.tolist()
        prompts, group, inserts = [], rollouts.group.tolist(), list(rollouts.inserts)
        for index, rows in rollouts.groups().items():
            for sharing in [[row] for row in rows] if self.per_answer else [rows]:
                ids = rollouts.completion_ids[sharing[0], : lengths[sharing[0]]].tolist() if self.per_answer else ""
                prompts.append(self.prompt_of(rollouts.prompts[index], seed, str(ids)))
                for row in sharing:
                    group[row] = len(prompts) - 1
                    inserts[row] = tuple(self.insert_of(insert, seed, str(ids)) for insert in inserts[row])
        return replace(rollouts, prompts=prompts, group=rollouts.group.new_tensor(group), inserts=inserts)


@dataclass
class HiddenVision(View):
    """No token may attend to a vision token.

    They are left out, and the other tokens keep their position ids. Under full attention that equals masking them.
    """

    name = "hidden"

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        if not prompt.media:
            return prompt
        text = ~prompt.vision_mask
        return replace(
            prompt, ids=prompt.ids[text], vision_mask=~text[text], positions=prompt.positions[:, text], media=[]
        )


@dataclass
class BlackenedPatches(View):
    """Squares of each image and frame turn black, at the size that the model sees.

    Attributes:
        probability: The chance for each square.
        side: A square's side, in pixels.
        per_answer: A fresh pattern per completion, instead of one per prompt.
    """

    probability: float = 0.5
    side: int = 14
    per_answer: bool = False

    name = "blackened"

    def __post_init__(self) -> None:
        require(
            0 < self.probability <= 1,
            f"probability, the share blackened, must be above 0 and at most 1, got {self.probability}.",
        )
        require(self.side >= 1, f"side must be at least 1, got {self.side}.")

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        return replace(prompt, media=[self._blacken(each, stream) for each in prompt.media]) if prompt.media else prompt

    def _blacken(self, medium: Medium, stream: torch.Generator) -> Medium:
        frames, _, height, width = medium.pixels.shape
        side = max(1, round(self.side * medium.zoom))
        squares = (frames, 1, -(-height // side), -(-width // side))
        kept = torch.rand(squares, generator=stream, dtype=torch.float32) >= self.probability
        kept = kept.repeat_interleave(side, dim=2).repeat_interleave(side, dim=3)
        return medium.altered(medium.pixels * kept[:, :, :height, :width])


@dataclass
class ShuffledFrames(View):
    """Each video's frames come in another order, never their own. The timestamps stay where they were."""

    name = "shuffled"

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        if not prompt.has_order:
            return prompt
        return replace(prompt, media=[_shuffle(each, stream) if each.has_order else each for each in prompt.media])


def _shuffle(video: Medium, stream: torch.Generator) -> Medium:
    while True:
        order = torch.randperm(len(video.times), generator=stream).tolist()
        order += order[-1:] * (len(video.pixels) - len(order))
        if (digests := tuple(video.digests[frame] for frame in order)) != video.digests:
            return replace(video, pixels=video.pixels[order], digests=digests, transient=True)
