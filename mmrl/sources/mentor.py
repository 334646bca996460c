"""MENTOR."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mmrl.policy.policy import ENTROPY
from mmrl.records.part import Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers import NativeSampler
from mmrl.samplers.mixture import Guide, MixedBatch
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.sources.base import Draw, Source
from mmrl.sources.wrapper import Wrapper
from mmrl.teachers.teacher import Teacher, as_teacher
from mmrl.utils.errors import at_least_one, not_negative, require
from mmrl.utils.masked import pool_mean

_UNGUIDED = 999.0  # far above any entropy


class MENTOR(Wrapper):
    """Adds completions in which a teacher helps with the tokens that the policy is unsure of. Better ones are learnt.

    They are rescored: as in the authors' code, nothing divides by the mixture, and one pass gives them the policy's own
    log-probs. They stay out of their group's mean and standard deviation, and their advantage is never negative.

    Args:
        teacher: A model with the policy's vocabulary: its name, or a ``Teacher`` with a view of its own.
        source: Makes the plain groups. Default: Sampled.
        count: The guided completions that each group gains.
        weight: Their advantage is this times their reward's lead over the plain mean.
        steps: The weight falls to 0 on a cosine over this many steps, and then there are none.
        quantile: The teacher alone chooses a token whose entropy is at this quantile of the last rollout's, or above.
    """

    needs = (ENTROPY,)
    traits: Traits = ("decodes_natively", "reads_reward", "sets_advantage")

    def __init__(
        self,
        teacher: Teacher | str,
        source: Source | None = None,
        count: int = 4,
        weight: float = 1.0,
        steps: int = 120,
        quantile: float = 0.95,
    ) -> None:
        super().__init__(source)
        own = as_teacher(teacher)
        require(
            bool(own.model_name) and not (own.url or own.hint or own.max_prompt_tokens) and own.completions == "all",
            "MENTOR's teacher decodes beside the policy. Give it a model_name, and no url, hint, completions or "
            "max_prompt_tokens.",
        )
        not_negative(count=count, weight=weight)
        at_least_one(steps=steps)
        require(0 < quantile <= 1, f"quantile must be above 0 and at most 1, got {quantile}. Try 0.95.")
        self.teacher = own.named("mentor", scores=False)
        self.count = count
        self.weight = weight
        self.steps = steps
        self.quantile = quantile
        self._full_at = _UNGUIDED

    def teachers(self, of_module: Teacher | None) -> list[Teacher]:
        return [self.teacher]

    def weight_at(self, step: int) -> float:
        """The factor on one step's guided advantages."""
        return self.weight * (1 + math.cos(math.pi * step / self.steps)) / 2 if self.count and step < self.steps else 0

    def _guide(self, draw: Draw) -> Guide:
        return Guide(*draw._host.teachers.model_of(self.teacher))

    def _serving(self, draw: Draw) -> AbstractContextManager[None]:
        return self._guide(draw).model.gathered() if self.weight_at(draw.step) else nullcontext()

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        plain, guide = self.source(prompts, draw), self._guide(draw)
        seen = [prompt for prompt in prompts if guide.view in prompt.for_teachers]  # a record may lack the crop
        if not (seen and self.weight_at(draw.step)):
            return plain
        return draw.join([plain, self._guided(seen, guide, draw)], prompts)

    @torch.no_grad()
    def _guided(self, prompts: Sequence[Prompt], guide: Guide, draw: Draw) -> Rollouts:
        policy, sampler, sampling = draw._host.policy, draw._host.sampler, draw._settings(self.count, seed=2)
        assert isinstance(sampler, NativeSampler)
        rows = []
        for batch in sampler._batches([policy, guide.model], prompts, sampling):
            found = MixedBatch(policy, batch, sampling, sampler._choose, guide, self._full_at).run()
            columns = (found["ids"], found["logp"], found["mask"].sum(dim=1))
            rows += [Turn(ids[:n], logp[:n]) for ids, logp, n in zip(*(c.tolist() for c in columns), strict=True)]
        every = torch.ones(len(rows), dtype=torch.bool)
        roles = {"kinds": ["guided"] * len(rows), "rescored": every, "counted": ~every}
        return draw._fresh(rollouts_of(policy, prompts, sampling, rows, **roles))

    def after_advantages(self, rollouts: Rollouts, draw: Draw) -> None:
        if "guided" in rollouts.kinds:
            reward, guided = rollouts.reward, rollouts.counted.new_tensor([k == "guided" for k in rollouts.kinds])
            lead = reward - pool_mean(reward, rollouts.counted & ~reward.isnan(), rollouts.group)
            own = self.weight_at(draw.step) * lead.nan_to_num().clamp(min=0)
            rollouts.set_advantage(own.where(guided, rollouts.advantage))

    def observe(self, rollouts: Rollouts) -> None:
        entropies = rollouts.signals[ENTROPY][rollouts.completion_mask]
        self._full_at = max(1e-6, float(entropies.kthvalue(math.ceil(self.quantile * len(entropies))).values))

    def state_dict(self) -> dict[str, Any]:
        return {"full_at": self._full_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._full_at = state_dict["full_at"]
