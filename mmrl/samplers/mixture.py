"""Decoding from a mixture of the policy and a teacher, who weighs more where the policy is unsure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.policy import Policy
from mmrl.policy.vocabulary import entropy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.decode_batch import Choice, DecodeBatch

Logp = Float[Tensor, "row vocabulary"]


@dataclass
class Guide:
    """A teacher that decodes beside the policy.

    Attributes:
        model: Its weights, gathered.
        view: Where a prompt's ``for_teachers`` has the teacher's own.
        align: Puts its logits in the policy's columns.
    """

    model: Policy
    view: str
    align: Callable[[Tensor], Tensor]


def mixed(policy: Logp, teacher: Logp, full_at: float) -> Logp:
    """The teacher's weight is the policy's entropy over ``full_at``, and at most 1."""
    weight = (entropy(policy) / full_at).clamp(max=1)[:, None]
    return torch.lerp(policy.exp(), teacher.exp(), weight).log()


class MixedBatch(DecodeBatch):
    """Steps both models at each token. The log-probs that it reports are the policy's."""

    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        choose: Choice,
        guide: Guide,
        full_at: float,
    ) -> None:
        self.teacher = guide.model.decoder([prompt.for_teachers[guide.view] for prompt in prompts], sampling, False)
        self.teacher_logits = self.teacher.logits

        def from_mixture(logp: Logp, uniform: Float[Tensor, "row"]) -> Int[Tensor, "row"]:
            may_end = self.position >= sampling.min_new_tokens
            taught = policy.vocabulary(guide.align(self.teacher_logits), may_end, sampling.temperature)
            return choose(mixed(logp, taught, full_at), uniform)

        super().__init__(policy, prompts, sampling, from_mixture)

    def _feed(self) -> Float[Tensor, "row vocabulary"]:
        self.teacher_logits, _ = self.teacher.feed(self.tokens, self.feeding)
        return super()._feed()

    def _drop_rows(self, feeding: Bool[Tensor, "row"]) -> bool:
        if dropped := super()._drop_rows(feeding):
            self.teacher.keep(self.completions)
        return dropped
