"""DPO's loss."""

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from mmrl.objectives import Objective
from mmrl.preference.pairs import pair_sum
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import positive, require


class DPOLoss(Objective):
    """Each token gets the loss of its pair. Its advantage weighs its log-ratio, so that credit rules act on it."""

    spans = "group"
    needs: tuple[object, ...] = ("ref_logp",)
    traits: Traits = ("learns_from_responses",)

    def __init__(self, beta: float, label_smoothing: float) -> None:
        positive(beta=beta)
        require(0 <= label_smoothing < 0.5, f"label_smoothing must be from 0 to below 0.5, got {label_smoothing}.")
        self.beta = beta
        self.label_smoothing = label_smoothing

    def margins(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """For each completion, by how much its pair's chosen side has the higher implicit reward."""
        return self.beta * pair_sum(rollouts.token_advantage * (logp - rollouts.signals["ref_logp"]), rollouts)

    def of_margins(self, margins: Float[Tensor, "batch"]) -> Float[Tensor, "batch"]:
        """The pair's loss."""
        return -(1 - self.label_smoothing) * logsigmoid(margins) - self.label_smoothing * logsigmoid(-margins)

    def measures(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> dict[str, Float[Tensor, "pair"]]:
        """TRL's metrics, which weigh no token."""
        ratios = self.beta * (logp.detach() - rollouts.signals["ref_logp"]) * rollouts.completion_mask
        chosen, rejected = rollouts.advantage > 0, rollouts.advantage < 0
        margins = pair_sum(ratios * rollouts.advantage[:, None], rollouts)[chosen]
        rewards = ratios.sum(dim=1)
        found = {
            "chosen": rewards[chosen],
            "rejected": rewards[rejected],
            "margins": margins,
            "accuracies": margins > 0,
        }
        return {f"rewards/{name}": values for name, values in found.items()}

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        for name, values in self.measures(logp, rollouts).items():
            rollouts.log(name, values)
        return self.of_margins(self.margins(logp, rollouts))[:, None].expand_as(logp)
