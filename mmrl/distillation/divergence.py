"""Divergences between the policy's whole distribution and the teacher's."""

import math
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mmrl.distillation.base import Distillation
from mmrl.objectives import LossTerm
from mmrl.objectives.ratios import log_ratio
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import Comparison, Logp
from mmrl.utils.errors import at_least_one, not_negative, positive, require

Support = Literal["teacher", "student"]
Rest = Literal["drop", "renormalise", "tail"]


class Divergence(Comparison):
    """The signal of ``TeacherDivergence``, whose options it has."""

    def __init__(
        self, name: str, beta: float, top_k: int | None, support: Support, rest: Rest, entry_cap: float | None = None
    ) -> None:
        super().__init__(name, top_k=top_k if support == "teacher" else None)
        self.beta = beta
        self.count = top_k
        self.support = support
        self.rest = rest
        self.entry_cap = entry_cap

    def compare(self, tokens: Int[Tensor, "token"], policy: Logp, *teachers: Logp) -> Float[Tensor, "token"]:
        p, q = policy, teachers[0]
        if self.count:
            ids = (q if self.support == "teacher" else p.detach()).topk(min(self.count, p.shape[1])).indices
            p, q = (self._with_rest(each.gather(1, ids)) for each in (p, q))
        if self.beta in (0, 1):
            entries = p.exp() * (p - q) if self.beta else q.exp() * (q - p)
        else:
            mixture = torch.logaddexp(p + math.log(1 - self.beta), q + math.log(self.beta))
            entries = self.beta * q.exp() * (q - mixture) + (1 - self.beta) * p.exp() * (p - mixture)
        return (entries if self.entry_cap is None else entries.clamp(max=self.entry_cap)).sum(dim=1)

    def _with_rest(self, top: Float[Tensor, "token top"]) -> Float[Tensor, "token entry"]:
        if self.rest == "tail":
            return torch.cat([top, (-top.logsumexp(dim=1, keepdim=True).clamp(max=-1e-7).expm1()).log()], dim=1)
        return top.log_softmax(dim=1) if self.rest == "renormalise" else top


class TeacherDivergence(Distillation, LossTerm):
    """GKD's generalised Jensen-Shannon divergence, at the sampling temperature. Checked against TRL, verl and OPSD.

    Args:
        beta: 0 is the forward KL, KL(teacher || policy), and 1 the reverse. Between, the teacher's share of a mixture.
        coef: Its weight.
        top_k: Sum over this many tokens alone. Default: the whole vocabulary.
        support: Whose likeliest tokens those are.
        rest: Drop the other tokens, renormalise without them, or count them as one more entry, the tail.
        entry_cap: The most that one entry of the sum adds, as in COPSD.
        floor: The least that a token's sum can be. verl sets 0 where it drops the rest.
        ratio_cap: Weigh each token by its probability ratio, up to this, as in Vision-OPD.
    """

    name = "teacher_divergence"

    def __init__(
        self,
        beta: float = 1.0,
        coef: float = 1.0,
        top_k: int | None = None,
        support: Support = "teacher",
        rest: Rest = "tail",
        entry_cap: float | None = None,
        floor: float | None = None,
        ratio_cap: float | None = None,
    ) -> None:
        require(0 <= beta <= 1, f"beta must be from 0 (forward KL) to 1 (reverse KL), got {beta}.")
        not_negative(coef=coef)
        at_least_one(top_k=top_k)
        positive(entry_cap=1 if entry_cap is None else entry_cap, ratio_cap=1 if ratio_cap is None else ratio_cap)
        require(support in ("teacher", "student"), f"support must be teacher or student, got {support!r}.")
        require(rest in ("drop", "renormalise", "tail"), f"rest must be drop, renormalise or tail, got {rest!r}.")
        require(bool(top_k) or (support, rest) == ("teacher", "tail"), "support and rest need top_k. Set that too.")
        self.coef = coef
        self.floor = floor
        self.ratio_cap = ratio_cap
        self.signal = Divergence(self.name, beta, top_k, support, rest, entry_cap)
        self.needs, self.live = self.signal.needs, (self.signal,)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        values = rollouts.signals[self.signal.name]
        values = values if self.floor is None else values.clamp(min=self.floor)
        return values * log_ratio(logp.detach(), rollouts).exp().clamp(max=self.ratio_cap) if self.ratio_cap else values
