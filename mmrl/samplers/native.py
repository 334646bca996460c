"""Sampling on the policy itself, on any device."""

from collections.abc import Collection, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.errors import MMRLError, require
from mmrl.policy.few_rows import few_rows
from mmrl.policy.policy import ENTROPY, LOGP, SIMILARITY, Policy
from mmrl.policy.vocabulary import entropy
from mmrl.prompt import Prompt
from mmrl.rollouts import Rollouts, Sampling
from mmrl.samplers.base import Sampler
from mmrl.seeds import generator


class NativeSampler(Sampler):
    """Runs each prompt once, decodes many prompts' answers together, and drops answers as they end.

    Each answer has its own random stream, so it does not depend on what else is in the batch. The log-probabilities
    it reports are those before ``top_k`` and ``top_p``, and so compare directly with the trainer's.

    Args:
        top_k: Sample from this many of the likeliest tokens. 0 is off.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. 1 is off.
        max_answers: About how many answers are decoded at once. Lower it if sampling runs out of memory.
    """

    def __init__(self, top_k: int = 0, top_p: float = 1.0, max_answers: int = 128) -> None:
        require(top_k >= 0, f"top_k must be 0 (off) or more, got {top_k}.")
        require(0 < top_p <= 1, f"top_p must be above 0 and at most 1 (off), got {top_p}.")
        require(max_answers >= 1, f"max_answers must be at least 1, got {max_answers}.")
        self.top_k = top_k
        self.top_p = top_p
        self.max_answers = max_answers

    @torch.no_grad()
    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        if not prompts:
            return Rollouts.empty(sampling, policy.device)
        size = max(1, self.max_answers // sampling.group_size) if policy.path.shares_prefix else 1
        with few_rows(policy.model, policy.device):
            parts = [
                self._decode(policy, prompts[start : start + size], sampling, SIMILARITY in signals)
                for start in range(0, len(prompts), size)
            ]
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        lengths = whole["mask"].sum(dim=1)
        whole = {name: values[:, : int(lengths.max())] for name, values in whole.items()}
        ids, mask, logp = whole.pop("ids"), whole.pop("mask"), whole.pop("logp")
        if not logp.isfinite().all():
            raise MMRLError("The model's logits are NaN or infinite. If it was training, lower --model.learning_rate.")
        answers = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
        return Rollouts(
            prompts=list(prompts),
            group=torch.arange(len(prompts), device=ids.device).repeat_interleave(sampling.group_size),
            completion_ids=ids,
            completion_mask=mask,
            truncated=~torch.isin(ids.gather(1, lengths[:, None] - 1)[:, 0], policy.vocabulary.end_ids),
            texts=policy.adapter.tokenizer.batch_decode(answers, skip_special_tokens=True),
            sampling=sampling,
            sampler_logp=logp,
            old_logp=logp.clone(),
            signals={**whole, LOGP: logp.clone()},
        )

    def _decode(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, similarity: bool
    ) -> dict[str, Tensor]:
        """Ids, mask, log-probabilities and signals, each ``[answer, max_new_tokens]``."""
        streams = [generator(sampling.seed, p.seed, answer) for p in prompts for answer in range(sampling.group_size)]
        draws = torch.stack([torch.rand(sampling.max_new_tokens, generator=s, dtype=torch.float32) for s in streams])
        draws = draws.to(policy.device)
        found = {name: torch.zeros_like(draws) for name in ["logp", ENTROPY, *[SIMILARITY] * similarity]}
        found |= {"ids": torch.zeros_like(draws, dtype=torch.long), "mask": torch.zeros_like(draws, dtype=torch.bool)}
        decoder = policy.decoder(prompts, sampling, similarity)
        rows, logits = torch.arange(len(draws), device=policy.device), decoder.logits
        for step in range(sampling.max_new_tokens):
            may_end = torch.full_like(rows, step >= sampling.min_new_tokens, dtype=torch.bool)
            logp = policy.vocabulary(logits, may_end, sampling.temperature)
            tokens = self._choose(logp, draws[rows, step]) if sampling.temperature else logp.argmax(dim=1)
            found["ids"][rows, step] = tokens
            found["mask"][:, step].index_fill_(0, rows, True)
            found["logp"][rows, step] = logp.gather(1, tokens[:, None])[:, 0]
            found[ENTROPY][rows, step] = entropy(logp)
            ended = torch.isin(tokens, policy.vocabulary.end_ids) | (step + 1 == sampling.max_new_tokens)
            if similarity:
                # A token's similarity is read where it is the input, so an answer's last token is fed too.
                measured = decoder.feed(rows, tokens)
                assert measured is not None
                found[SIMILARITY][rows, step] = measured
            going = (~ended).nonzero()[:, 0]  # the one time for each token that the host waits for the device
            if not len(going):
                break
            rows = rows[going]
            if similarity:
                logits = decoder.logits[going]
            else:
                decoder.feed(rows, tokens[going])
                logits = decoder.logits
        return found

    def _choose(self, logp: Float[Tensor, "live vocabulary"], draws: Float[Tensor, "live"]) -> Int[Tensor, "live"]:
        """Invert the cumulative distribution at uniform draws."""
        probabilities = logp.exp()
        if self.top_k or self.top_p < 1:
            ranked, order = probabilities.topk(min(self.top_k or logp.shape[1], logp.shape[1]), dim=1)
            ahead = ranked.cumsum(dim=1) - ranked
            ranked = ranked * (ahead < self.top_p * ranked.sum(dim=1, keepdim=True))
            probabilities = torch.zeros_like(probabilities).scatter(1, order, ranked)
        # In float32 the rounding of a long sum can give a banned token a sliver. Apple's GPUs have no float64.
        cumulative = probabilities.cumsum(dim=1, dtype=torch.float32 if logp.is_mps else torch.float64)
        chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
        return chosen.clamp(max=logp.shape[1] - 1)
