"""Video-KTR's credit: only key tokens learn, those that are uncertain or depend on the frames or their order."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require

_SIGNALS = {"entropy": "entropy", "visual": "logp_hidden", "temporal": "logp_shuffled"}
# A group's first tokens all have one entropy. Rounding, which micro-batches change, must not break such a tie.
_ROUNDING = 1e-5


class VideoKTRCredit(TokenCredit):
    """Keep the tokens that rank high on any of three scores, and take the rest out of the loss, KL term included.

    Its statistics span one prompt's group. Images, and videos of identical frames, have no temporal score.
    A text-only record keeps all its tokens. A ratio of 0 switches a score off, and saves its forward pass.

    Args:
        entropy_ratio: The share of tokens chosen by entropy.
        visual_ratio: The share chosen by the fall in log-prob when vision tokens are hidden.
        temporal_ratio: The share chosen by the fall when frames are shuffled.
    """

    def __init__(self, entropy_ratio: float = 0.2, visual_ratio: float = 0.2, temporal_ratio: float = 0.2) -> None:
        ratios = {"entropy": entropy_ratio, "visual": visual_ratio, "temporal": temporal_ratio}
        for name, ratio in ratios.items():
            require(0 <= ratio <= 1, f"{name}_ratio must be from 0 to 1, got {ratio}. Try 0.2.")
        self.ratios = {name: ratio for name, ratio in ratios.items() if ratio}
        require(bool(self.ratios), "With all three ratios at 0, no token would learn. Try 0.2 for each.")
        self.needs = tuple(_SIGNALS[name] for name in self.ratios)
        self.needs_media = "video" if list(self.ratios) == ["temporal"] else "any"

    def chosen(self, rollouts: Rollouts) -> dict[str, Bool[Tensor, "batch token"]]:
        """The tokens that each score selects."""
        found = {}
        for name, ratio in self.ratios.items():
            score = rollouts.signals[_SIGNALS[name]]
            score = score if name == "entropy" else rollouts.signals["logp"] - score
            usable = rollouts.completion_mask & score.isfinite()
            found[name] = torch.zeros_like(usable)
            for index, rows in rollouts.groups().items():
                if name == "temporal" and not rollouts.prompts[index].has_order:
                    rows = [row for row in rows if any(each.context.has_order for each in rollouts.inserts[row])]
                if usable[rows].any():
                    threshold = score[rows][usable[rows]].quantile(1 - ratio) - _ROUNDING
                    found[name][rows] = usable[rows] & (score[rows] >= threshold)
        return found

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        key = torch.stack(list(self.chosen(rollouts).values())).any(dim=0) | ~rollouts.has_media[:, None]
        rollouts.log("key_tokens", key[rollouts.completion_mask])
        rollouts.loss_mask = rollouts.loss_mask & key
        return rollouts.token_advantage * key
