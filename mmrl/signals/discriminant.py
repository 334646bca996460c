"""How clearly each token's gradient tells the better completions from the worse, as DelTA measures it."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.activations import in_float32, traces
from mmrl.policy.policy import LOGP
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.ranks import Ranks
from mmrl.signals.base import Models, Signal

_LEAST_SPREAD = 1e-4


@dataclass
class DiscriminantWeight(Signal):
    """DelTA's weights, with mean 1 over all ranks. The options are described at ``DelTACredit``.

    The vectors stay in host memory, on their own rank. Ranks exchange sums of them, equally often whatever they hold.
    """

    refinements: int
    low: float
    high: float

    name = "discriminant_weight"
    needs = (LOGP,)

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        mask, advantage = rollouts.completion_mask, rollouts.advantage[:, None].expand_as(rollouts.completion_mask)
        sided = mask & (advantage != 0)
        counts, width = sided.sum(dim=1), models.policy.model.get_output_embeddings().weight.shape[1]
        vectors = torch.empty(int(counts.sum()), width, dtype=torch.float32, device="cpu")
        of_row = vectors.split(counts.tolist()) if len(rollouts) else ()
        for trace in traces(models.policy, rollouts, counts.nonzero()[:, 0].tolist()):
            doubt = -rollouts.signals[LOGP][trace.row, mask[trace.row], None].expm1()
            of_row[trace.row].copy_(doubt * trace.hidden[:-1])
        with in_float32(vectors.device):
            scores = self.scores(vectors, advantage[sided].cpu(), models.ranks)
        if scores is None:
            return mask.float()
        scores = torch.zeros_like(rollouts.old_logp).masked_scatter(sided, scores.to(mask.device))
        weights = (self.low + (self.high - self.low) * scores) * mask
        total, count = models.ranks.sum(torch.stack([weights.sum(), mask.sum()]))
        return weights * count / total

    def scores(
        self, vectors: Float[Tensor, "token dim"], advantage: Float[Tensor, "token"], ranks: Ranks
    ) -> Float[Tensor, "token"] | None:
        """``sigmoid(margin / spread)`` for each token, or None if one side has no token on any rank."""
        sides = torch.stack([advantage > 0, advantage < 0]).float()
        counts = ranks.sum(sides.sum(dim=1))
        if not counts.all():
            return None

        def margins(weights: Float[Tensor, "token"]) -> Float[Tensor, "token"]:
            """The squared distance to the other side's centre, minus that to the own side's."""
            shares = sides * weights
            good, bad = ranks.sum(shares @ vectors) / ranks.sum(shares.sum(dim=1, keepdim=True))
            return advantage.sign() * (2 * vectors @ (good - bad) - (good + bad) @ (good - bad))

        def spreads(margin: Float[Tensor, "token"]) -> Float[Tensor, "token"]:
            centred = margin - ranks.sum(sides @ margin) / counts @ sides
            return (ranks.sum(sides @ centred.square()) / counts).sqrt().clamp(min=_LEAST_SPREAD) @ sides

        margin = margins(advantage.abs())
        spread = spreads(margin)
        for _ in range(self.refinements):
            # As in the authors' code, the spread lags: it is that of the margins which placed the centres.
            sureness = (margin / spread).sigmoid().clamp(min=1e-20)
            margin, spread = margins(advantage.abs() * sureness), spreads(margin)
        return (margin / spread).sigmoid()
