"""A teacher's forward passes, and its whole distribution again from the little that they keep."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import linear

from mmrl.policy.policy import Policy, may_end_at
from mmrl.policy.vocabulary import BANNED_LOGIT, in_chunks
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.signals.teacher import TeacherDistribution
from mmrl.teachers.alignment import Alignment
from mmrl.utils.errors import require

Logp = Float[Tensor, "token vocabulary"]
# The LM head's input, or the likeliest log-probs and then their ids, or nothing.
Kept = Float[Tensor, "token kept"]


class Scorer:
    """Scores as the policy does: at its temperature, in its columns, and with its bans.

    Args:
        alignment: From the teacher's ids to the policy's.
        wanted: What a loss needs beside the sampled tokens' log-probs.
    """

    def __init__(self, alignment: Alignment, wanted: TeacherDistribution | None) -> None:
        self.alignment = alignment
        self.wanted = wanted
        self.keeps_states = wanted is not None and not wanted.top_k
        self.head: list[Tensor] = []

    def take_head(self, model: Policy) -> None:
        """While the teacher's weights are in place and gathered. The update runs when they no longer are."""
        if self.keeps_states:
            self.head = [
                each.detach().to(model.compute_dtype, copy=model.sharded or each.requires_grad)
                for each in model.model.get_output_embeddings().parameters()
            ]

    @torch.no_grad()
    def read(self, model: Policy, policy: Policy, part: Rollouts) -> tuple[Float[Tensor, "token"], Kept]:
        """One pass over a micro-batch that has the teacher's prompts. What is kept is in host memory."""
        top_k = min((self.wanted and self.wanted.top_k) or 0, self.alignment.width)

        def reduce(states: Tensor, tokens: Tensor, may_end: Tensor) -> Float[Tensor, "token value"]:
            logp = self._normalised(model.path.project(states), may_end, policy, part.sampling)
            top = logp.topk(top_k) if top_k else ()
            return torch.cat([logp.gather(1, tokens[:, None]), *(each.float() for each in top)], dim=1)

        def work() -> tuple[Tensor, Tensor]:
            tokens, may_end = part.completion_ids[part.completion_mask], may_end_at(part)
            states, hidden = self._states(model, part)
            values = in_chunks(reduce, states, tokens, may_end)
            return values[:, 0], hidden.to(model.compute_dtype) if self.keeps_states else values[:, 1:]

        logp, kept = model(work)
        return logp, kept.cpu()

    def _states(self, model: Policy, part: Rollouts) -> tuple[Tensor, Tensor]:
        """What the path gives, and the LM head's input. On the plain path the first are logits."""
        if model.path_name != "plain" or not self.keeps_states:
            return (model.states(part)[0],) * 2
        head, seen = model.model.get_output_embeddings(), []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            logits = torch.cat([model.states(part.select([row]))[0] for row in range(len(part))])
        hidden = torch.cat([each[-n - 1 : -1] for each, n in zip(seen, part.lengths.tolist(), strict=True)])
        require(
            bool((head(hidden[:1]) - logits[:1]).norm() <= 0.02 * logits[:1].norm()),
            f"{model.adapter.config.model_type} models change their logits after the LM head, so the teacher's whole "
            "distribution cannot be kept. Use --model.method sampled, or a TeacherDivergence on the teacher's top_k.",
        )
        return logits, hidden

    def distribution(self, policy: Policy, sampling: Sampling) -> Callable[[Kept, Bool[Tensor, "token"]], Logp]:
        """Gives the log-probs of a few tokens. Those outside a top k that was kept are impossible."""
        if self.keeps_states:
            return partial(self._from_states, policy, sampling, self.head)
        return partial(self._from_top, policy, sampling)

    def _from_states(self, policy: Policy, sampling: Sampling, head: list[Tensor], kept: Kept, may_end: Tensor) -> Logp:
        return self._normalised(linear(kept, *head), may_end, policy, sampling)

    def _from_top(self, policy: Policy, sampling: Sampling, kept: Kept, may_end: Tensor) -> Logp:
        logp, ids = kept.chunk(2, dim=1)
        if not sampling.recorded:  # a server bans nothing. These stay in the top k, with no probability.
            logp = logp.masked_fill(torch.isin(ids.long(), policy.vocabulary.banned_ids), BANNED_LOGIT / 2)
        return logp.new_full((len(kept), self.alignment.width), BANNED_LOGIT).scatter_(1, ids.long(), logp)

    def _normalised(self, logits: Tensor, may_end: Tensor, policy: Policy, sampling: Sampling) -> Logp:
        logits = self.alignment(logits)
        if sampling.recorded:
            return logits.log_softmax(dim=1, dtype=torch.float32)
        return policy.vocabulary(logits, may_end, sampling.temperature)
