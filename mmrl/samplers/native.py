"""Sampling on the policy itself, on any device."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.policy import LOGP, SIMILARITY, Policy
from mmrl.policy.speedups.decode_linear import patched_linears
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.base import Sampler, SamplerRun
from mmrl.samplers.branch_batch import Tree, batches_of, grow, trees_of
from mmrl.samplers.branches import Branch, branched
from mmrl.samplers.decode_batch import DecodeBatch
from mmrl.samplers.decode_check import fastest_way
from mmrl.samplers.footprint import bytes_for_branches, bytes_per_prompt
from mmrl.samplers.routes import check_replay
from mmrl.samplers.rows import require_finite
from mmrl.samplers.turn_batch import TurnBatch
from mmrl.samplers.turns import Turn, Turns
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.ranks import Ranks
from mmrl.utils.devices import free_memory
from mmrl.utils.errors import require

# The shares of free memory that a decode batch may take, and that a sharded model's gathered weights may.
_FOR_A_BATCH, _FOR_THE_WEIGHTS = 0.7, 0.5
_ROWS_IF_MEMORY_IS_UNKNOWN = 128
# Sampling first picks a block of this many tokens, since a cumsum over the whole vocabulary is slow on a GPU.
_BLOCK = 512


class NativeSampler(Sampler):
    """Prefills each prompt once, decodes many prompts' completions together, and drops those that finish.

    Each completion has its own seed, so it does not depend on the rest of the batch. Its log-probs are those
    before ``top_k`` and ``top_p``, and so compare directly with the trainer's.

    Args:
        top_k: Sample from this many of the likeliest tokens. 0 is off.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. 1 is off.
        max_answers: About how many completions to decode at once. Default: what fits in free GPU memory, or else 128.
        gather_weights: Under FSDP, hold all the weights on each rank while sampling. Otherwise each layer is gathered
            for each token, which is far slower. Default: if they fit in half of the free memory.
        replay_routing: For a mixture of experts, train each token through the experts that it was sampled with.
    """

    # Whether ``_choose`` has no host sync, and so can be part of a CUDA graph.
    _replayable = True

    def __init__(
        self,
        top_k: int = 0,
        top_p: float = 1.0,
        max_answers: int | None = None,
        gather_weights: bool | None = None,
        replay_routing: bool = False,
    ) -> None:
        require(top_k >= 0, f"top_k must be 0 (off) or more, got {top_k}.")
        require(0 < top_p <= 1, f"top_p must be above 0 and at most 1 (off), got {top_p}.")
        require(max_answers is None or max_answers >= 1, f"max_answers must be at least 1, got {max_answers}.")
        self.top_k = top_k
        self.top_p = top_p
        self.max_answers = max_answers
        self.gather_weights = gather_weights
        self.replay_routing = replay_routing

    def check(self, module: SamplerRun) -> None:
        if self.replay_routing:
            check_replay(module.preparer.adapter.config)

    def serving(self, policy: Policy, ranks: Ranks) -> AbstractContextManager[None]:
        gather = self.gather_weights
        if gather is None and policy.sharded:
            free = free_memory(policy.device)
            size = sum(weight.numel() for weight in policy.parameters()) * policy.compute_dtype.itemsize
            gather = all(ranks.gather(free is None or size <= _FOR_THE_WEIGHTS * free))
            if not gather:
                policy.kernels.log_once(
                    "Native sampling gathers each layer for each token, since the whole model does not fit. That is "
                    "very slow: use vLLM with tensor parallelism."
                )
        return policy.gathered() if gather else in_lockstep(policy, ranks)

    @torch.no_grad()
    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        if not prompts:
            return Rollouts.empty(sampling, policy.device)
        with _decoding(policy):
            way = fastest_way(policy, self._choose, self._replayable)
            size = self._prompts_per_batch(policy, prompts, sampling)
            parts = [
                DecodeBatch(
                    policy,
                    prompts[start : start + size],
                    sampling,
                    self._choose,
                    SIMILARITY in signals,
                    *way,
                    self.replay_routing,
                ).run()
                for start in range(0, len(prompts), size)
            ]
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        lengths = whole["mask"].sum(dim=1)
        whole = {name: values[:, : int(lengths.max())] for name, values in whole.items()}
        ids, mask, logp = whole.pop("ids"), whole.pop("mask"), whole.pop("logp")
        require_finite(bool(logp.isfinite().all()))
        completions = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
        return Rollouts(
            prompts=list(prompts),
            group=torch.arange(len(prompts), device=ids.device).repeat_interleave(sampling.group_size),
            completion_ids=ids,
            completion_mask=mask,
            truncated=~torch.isin(ids.gather(1, lengths[:, None] - 1)[:, 0], policy.vocabulary.eos_ids),
            texts=policy.adapter.tokenizer.batch_decode(completions, skip_special_tokens=True),
            sampling=sampling,
            sampler_logp=logp,
            old_logp=logp.clone(),
            signals={**whole, LOGP: logp.clone()},
        )

    def turns(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[tuple[int, Turns]]:
        if not self._steps_rows_apart(policy):
            yield from super().turns(policy, prompts, sampling)
            return
        with _decoding(policy):
            way = fastest_way(policy, self._choose, self._replayable)
            size = self._prompts_per_batch(policy, prompts, sampling)
            for start in range(0, len(prompts), size):
                own = prompts[start : start + size]
                yield len(own), TurnBatch(policy, own, sampling, self._choose, *way)

    @torch.no_grad()
    def branch(self, policy: Policy, branches: Sequence[Branch], sampling: Sampling) -> Rollouts:
        """On the packed path each prompt runs once, and so do starts that are prefixes of one another."""
        if not self._steps_rows_apart(policy) or self.replay_routing:
            return super().branch(policy, branches, sampling)
        rests: dict[int, Turn] = {}
        if trees := trees_of(branches, sampling, policy.vocabulary.eos_ids.tolist()):
            with _decoding(policy):
                way = fastest_way(policy, self._choose, self._replayable)
                most = self._branches_per_batch(policy, trees)
                for own in batches_of(trees, most):
                    rests |= grow(policy, own, sampling, most, self._choose, way)
        rows = range(sum(branch.count for branch in branches))
        return branched(policy, branches, sampling, [rests.get(row, Turn([], [])) for row in rows])

    def _batches(
        self, models: Sequence[Policy], prompts: Sequence[Prompt], sampling: Sampling
    ) -> Iterator[Sequence[Prompt]]:
        """For a source that decodes by itself: the prompts, in batches that all these models can hold at once."""
        with ExitStack() as ready:
            for model in models:
                ready.enter_context(_decoding(model))
            size = max(1, min(self._prompts_per_batch(model, prompts, sampling) for model in models) // len(models))
            yield from (prompts[start : start + size] for start in range(0, len(prompts), size))

    def _steps_rows_apart(self, policy: Policy) -> bool:
        """The other paths' caches take no row apart from the rest, and a subclass may have changed the sampling."""
        return policy.path.shares_prefix and type(self).__call__ is NativeSampler.__call__

    def _branches_per_batch(self, policy: Policy, trees: Sequence[Tree]) -> int:
        free = free_memory(policy.device)
        if self.max_answers or free is None:
            return self.max_answers or _ROWS_IF_MEMORY_IS_UNKNOWN
        least, per_row = bytes_for_branches(policy, trees)
        return max(1, int(_FOR_A_BATCH * free - least) // per_row)

    def _prompts_per_batch(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> int:
        if policy.path_name == "plain":
            return 1
        free = free_memory(policy.device)
        if self.max_answers or free is None:
            return max(1, (self.max_answers or _ROWS_IF_MEMORY_IS_UNKNOWN) // sampling.group_size)
        fitting = max(1, int(_FOR_A_BATCH * free) // bytes_per_prompt(policy, max(map(len, prompts)), sampling))
        return math.ceil(len(prompts) / math.ceil(len(prompts) / fitting))  # batches of one size

    def _choose(self, logp: Float[Tensor, "live vocabulary"], uniform: Float[Tensor, "live"]) -> Int[Tensor, "live"]:
        """Invert the cumulative distribution at uniform random numbers."""
        probabilities = logp.exp()
        if self.top_k or self.top_p < 1:
            ranked, order = probabilities.topk(min(self.top_k or logp.shape[1], logp.shape[1]), dim=1)
            ahead = ranked.cumsum(dim=1) - ranked
            ranked = ranked * (ahead < self.top_p * ranked.sum(dim=1, keepdim=True))
            probabilities = torch.zeros_like(probabilities).scatter(1, order, ranked)
        if short := -logp.shape[1] % _BLOCK:
            probabilities = pad(probabilities, (0, short))
        blocks = probabilities.unflatten(1, (-1, _BLOCK))
        block, within = _invert(blocks.sum(dim=2), uniform[:, None])
        token, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0], within)
        return (block * _BLOCK + token)[:, 0].clamp(max=logp.shape[1] - 1)


def _decoding(policy: Policy) -> AbstractContextManager[None]:
    return patched_linears(policy.model, policy.device) if policy.options.speedups.decode_linear else nullcontext()


def _invert(
    masses: Float[Tensor, "live item"], uniform: Float[Tensor, "live 1"]
) -> tuple[Int[Tensor, "live 1"], Float[Tensor, "live 1"]]:
    """The item that each number in [0, 1) falls on, and how far into it."""
    # In float32 the rounding of a long sum can give a banned token a sliver. Apple's GPUs have no float64.
    ends = masses.cumsum(dim=1, dtype=torch.float32 if masses.is_mps else torch.float64)
    targets = uniform * ends[:, -1:]
    chosen = torch.searchsorted(ends, targets, right=True).clamp(max=masses.shape[1] - 1)
    return chosen, (1 - (ends.gather(1, chosen) - targets) / masses.gather(1, chosen)).clamp(0, 1 - 2**-23)
