"""Stops a run whose rewards apply to nothing, since it would spend all its steps without a gradient."""

from mmrl.records.part import traits_of
from mmrl.records.rollouts import Rollouts
from mmrl.training.hooks import having
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import RewardError

# So many must go by without a reward, for a dataset may well hold some records that none applies to.
_BATCHES, _PROMPTS = 3, 16
_NEED_NO_REWARD = {"ignores_rewards", "makes_own_reward", "replaces_policy_loss"}


class RewardWatch:
    """Watches the first batches, until any completion on any rank has had a score."""

    def __init__(self, loop: TrainingLoop) -> None:
        self.loop = loop
        self._settled = self._scored = False
        self._batches = self._own_prompts = self._with_reference = 0
        self._example = ""

    def see(self, own: Rollouts) -> None:
        """Take note of this rank's scored completions."""
        if self._settled or not len(own):
            return
        has_fault = any(each and each.end == "fault" for each in own.episodes)  # which has a warning of its own
        self._scored |= has_fault or bool(own.token_rewards) or not own.reward.isnan().all()
        self._own_prompts += len(own.prompts)
        self._with_reference += sum(prompt.sample.answer is not None for prompt in own.prompts)
        self._example = self._example or own.prompts[0].sample.where

    def check(self) -> None:
        """After each batch, on every rank."""
        loop = self.loop
        if self._settled or not loop.uses_rewards:
            return
        scored, prompts, references, examples = zip(
            *loop.ranks.gather((self._scored, self._own_prompts, self._with_reference, self._example)), strict=True
        )
        self._settled = any(scored) or self._learns_otherwise(labelled=any(references))
        self._batches += 1
        enough = self._batches >= _BATCHES and sum(prompts) >= _PROMPTS
        whole = min(loop.trainer.num_training_batches, loop.total_updates / (loop.minibatches * loop.passes))
        if self._settled or not any(prompts) or not (enough or self._batches >= whole):
            return
        fix = (
            "Use a reward that applies to these records: `mmrl check --config` tries them."
            if any(references)
            else "None of them has a reference answer. If they hold one, map it: --data.columns '{answer: NAME}'."
        )
        raise RewardError(
            f"Every reward ({', '.join(loop.rewards.rewards)}) gave None for all completions of the first "
            f"{sum(prompts)} prompt(s), such as {max(examples)}, so there is nothing to learn from. {fix}"
        )

    def _learns_otherwise(self, labelled: bool) -> bool:
        loop, callbacks = self.loop, self.loop.trainer.callbacks
        if any(traits_of(each) & _NEED_NO_REWARD for each in (*loop.parts, *callbacks)):
            return True
        if not any(reward._has_total for reward in loop.rewards.rewards.values()):
            return True
        # A user's own part need not declare its traits. On data without labels, it is taken to need none.
        parts = (*loop.parts, *having("on_after_credit", callbacks), *having("loss_term", callbacks))
        return not labelled and any(not type(each).__module__.startswith("mmrl.") for each in parts)
