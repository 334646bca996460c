"""DAPO's settings, on which VPPO and PGPO build."""

from typing import Any

from mmrl.modules.grpo import GRPO
from mmrl.objectives import ClippedObjective, Objective


class DAPO(GRPO):
    """GRPO with a higher upper clip, and with tied groups replaced by fresh ones.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        objective: The loss of each token. Default: ClippedObjective with 0.2, 0.28 and a dual clip of 3.
        dynamic_sampling: Drop groups whose accuracies tie, and sample further batches until one is full.
    """

    def __init__(
        self, model_name: str, *, objective: Objective | None = None, dynamic_sampling: bool = True, **kwargs: Any
    ) -> None:
        objective = objective or ClippedObjective(0.2, 0.28, 3.0)
        super().__init__(model_name, objective=objective, dynamic_sampling=dynamic_sampling, **kwargs)
