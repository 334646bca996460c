"""Credit by attention entropy: first to anchors, whose attention is focused, and later to explorers, whose is not."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.attention import AttentionEntropy
from mmrl.utils.errors import require
from mmrl.utils.masked import row_softmax, row_z


class AnchorCredit(TokenCredit):
    """Weight tokens by ``softmax((2 * progress - 1) * z(attention entropy) / temperature)``.

    The abstract names the two kinds of token and a changing soft weight. All formulas and defaults are our reading.
    Its statistics span one completion. The weights have mean 1, and are all 1 halfway through the run.

    Args:
        temperature: Lower values put the credit on fewer tokens.
        layer: Whose attention is read, counted from 0. Default: the middle one.
    """

    traits: Traits = ("reads_attention",)
    needs_progress = True

    def __init__(self, temperature: float = 2.0, layer: int | None = None) -> None:
        require(temperature > 0, f"temperature must be positive, got {temperature}. Try 2.")
        self.temperature = temperature
        self.layer = layer
        self.needs = (AttentionEntropy(layer),)

    def check(self, module: Run) -> None:
        depth = module.preparer.adapter.config.get_text_config().num_hidden_layers
        require(
            self.layer is None or 0 <= self.layer < depth,
            f"AnchorCredit's layer must be from 0 to {depth - 1} for this model, got {self.layer}.",
        )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, lean = rollouts.completion_mask, 2 * min(1.0, rollouts.progress) - 1
        spread = row_z(rollouts.signals[AttentionEntropy.name], mask)
        share = row_softmax(lean * spread / self.temperature, mask)
        return rollouts.token_advantage * rollouts.lengths[:, None] * share
