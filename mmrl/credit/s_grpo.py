"""S-GRPO's credit: the loss covers each completion's first tokens, and a random few of the rest."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.seeds import generator


class SGRPOCredit(TokenCredit):
    """Keep some tokens of each completion, and take the rest out of the loss and its divisor.

    This is our reading of the abstract. The choice depends on the step's seed, the record and the completion's number.
    All tokens still run through the model, so it saves no memory.

    Args:
        first_tokens: How many tokens at the start are always kept.
        probability: The chance for each later one.
        max_tokens: No more are kept once there are this many.
    """

    def __init__(self, first_tokens: int = 16, probability: float = 0.5, max_tokens: int = 100) -> None:
        require(
            0 <= first_tokens <= max_tokens and max_tokens >= 1,
            f"max_tokens must be at least 1, and first_tokens from 0 to that; got {max_tokens} and {first_tokens}.",
        )
        require(0 < probability <= 1, f"probability must be above 0 and at most 1, got {probability}. Try 0.5.")
        self.first_tokens = first_tokens
        self.probability = probability
        self.max_tokens = max_tokens

    def check(self, module: Run) -> None:
        certain = self.max_tokens if self.probability == 1 else self.first_tokens
        require(
            certain < module.sampling.max_new_tokens,
            f"SGRPOCredit keeps the first {certain} tokens, and max_new_tokens is {module.sampling.max_new_tokens}, "
            "so it would drop none. Lower its `first_tokens` or `max_tokens`.",
        )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        picked, lengths = torch.zeros_like(rollouts.completion_mask, device="cpu"), rollouts.lengths.tolist()
        for index, rows in rollouts.groups().items():
            for number, row in enumerate(rows):
                stream = generator(rollouts.sampling.seed, "s-grpo", rollouts.prompts[index].seed, number)
                uniform = torch.rand(lengths[row], generator=stream, dtype=torch.float32)
                picked[row, : lengths[row]] = uniform < self.probability
        picked[:, : self.first_tokens] = True
        kept = (picked & (picked.cumsum(dim=1) <= self.max_tokens)).to(rollouts.loss_mask)
        rollouts.log("kept_tokens", kept[rollouts.completion_mask])
        rollouts.loss_mask = rollouts.loss_mask & kept
        return rollouts.token_advantage * kept
