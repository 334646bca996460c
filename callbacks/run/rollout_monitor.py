"""Notices when most of what is sampled teaches nothing."""

from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from mmrl.advantages import tied
from mmrl.records.part import traits_of
from mmrl.utils.errors import require


class RolloutMonitor(Callback):
    """Warns once when most groups tie, and once when most completions are truncated.

    Args:
        limit: It warns of a share above this, and never at 1.
        window: The shares are averaged over this many rollouts. A shorter run is judged when it ends.
    """

    def __init__(self, limit: float = 0.5, window: int = 5) -> None:
        require(0 <= limit <= 1, f"RolloutMonitor's limit must be from 0 to 1, got {limit}.")
        require(window >= 1, f"RolloutMonitor's window must be at least 1, got {window}.")
        self.limit = limit
        self.window = window
        self.recent: list[dict[str, float]] = []
        self.warned: list[str] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if (rollouts := outputs["rollouts"]) is None or not pl_module.uses_rewards:
            return
        # The logged shares also count the groups that dynamic sampling dropped.
        shares = {name: float(trainer.callback_metrics[f"train/{name}"]) for name in ("tied_groups", "truncated")}
        credited = rollouts.token_advantage[tied(rollouts.reward, rollouts.group)].any()
        replaced = any("replaces_policy_loss" in traits_of(each) for each in pl_module.trainer.callbacks)
        if credited or replaced:  # then ties cost nothing
            shares["tied_groups"] = 0.0
        if pl_module.sampling.min_new_tokens == pl_module.sampling.max_new_tokens:  # a length fixed on purpose
            shares["truncated"] = 0.0
        self.recent = [*self.recent, shares | {"right": rollouts.correct.float().mean().item()}][-self.window :]
        if len(self.recent) == self.window:
            self._judge(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.recent:
            self._judge(trainer, pl_module)

    def _judge(self, trainer: Trainer, pl_module: Any) -> None:
        mean = {name: fmean(shares[name] for shares in self.recent) for name in self.recent[0]}
        ties = (
            "Most completions are correct: use harder records"
            if mean["right"] > 0.5
            else "Check in completions.jsonl that the reward reads the final answers correctly. If so, use easier "
            "records or a reward with partial credit"
        )
        refill = "" if pl_module.dynamic_sampling else " --model.dynamic_sampling true replaces tied groups."
        messages = {
            "tied_groups": "of groups have the same reward for every completion, and so teach nothing. "
            f"{ties}, or raise --model.group_size or --model.temperature.{refill}",
            "truncated": f"of completions are truncated at {pl_module.sampling.max_new_tokens} tokens, so rewards "
            "may miss the final answer. Raise --model.max_new_tokens, or ask for shorter completions in the prompt.",
        }
        for name, message in messages.items():
            if mean[name] > self.limit and name not in self.warned:
                self.warned.append(name)
                rank_zero_warn(f"At step {trainer.global_step}, {mean[name]:.0%} {message}")

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self.recent), "warned": list(self.warned)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.recent, self.warned = state_dict["recent"], state_dict["warned"]
