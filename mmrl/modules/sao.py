"""SAO: one episode for each prompt, with a critic whose attention is frozen."""

from typing import Any, Literal

from mmrl.modules.ppo import PPO
from mmrl.objectives import Objective, SAOLoss
from mmrl.policy.policy import Policy


class SAO(PPO):
    """From third-party notes. The lambda is our reading, and so is a warm-up in the place of the critic's pre-training.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        lam: GAE's lambda. adaptive is 1 - 1 / (1.5 L), for a completion of L units.
        critic_updates: For each update of the policy.
        critic_warmup_steps: The first steps, in which the policy is frozen.
        objective: The loss of each token. Default: SAOLoss.
    """

    def __init__(
        self,
        model_name: str,
        *,
        lam: float | Literal["adaptive"] = "adaptive",
        critic_updates: int = 2,
        critic_warmup_steps: int = 50,
        objective: Objective | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"critic_updates": critic_updates, "critic_warmup_steps": critic_warmup_steps}
        super().__init__(model_name, lam=lam, objective=objective or SAOLoss(), **kwargs)

    def _freeze_critic(self, model: Policy) -> None:
        for name, weight in model.named_parameters():
            if "_attn." in name:
                weight.requires_grad_(False)
