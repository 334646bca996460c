"""How widely the model's attention is spread when it predicts each token."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.activations import Attention, attentions
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal


@dataclass
class AttentionEntropy(Signal):
    """The entropy of a layer's head-averaged attention over n keys, vision tokens included, divided by log n."""

    layer: int | None = None  # the middle one

    name = "attention_entropy"

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        depth = models.policy.adapter.config.get_text_config().num_hidden_layers
        layer = depth // 2 if self.layer is None else self.layer
        found = torch.zeros_like(rollouts.old_logp)
        for prompt, completions in attentions(models.policy, rollouts, range(len(rollouts)), [layer]):
            first = spread(replace(prompt, queries=[query[-1:] for query in prompt.queries]))
            for row, completion in completions.items():
                found[row, : len(completion)] = torch.cat([first, spread(completion)[:-1]])
        return found


def spread(attention: Attention) -> Float[Tensor, "query"]:
    """From 0, for all weight on one key, to 1, for the same on all."""
    values = []
    for block in attention.blocks():
        visible = torch.arange(1, block.shape[1] + 1).to(block)[-len(block) :]
        values.append((torch.special.entr(block).sum(dim=1) / visible.log()).where(visible > 1, 0))
    return torch.cat(values)
