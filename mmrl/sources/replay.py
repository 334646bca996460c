"""R³'s replay and reflection."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from mmrl.records.part import Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.sources.base import Draw, Request, Source
from mmrl.sources.memory import Memory, Stored, ids_of
from mmrl.sources.wrapper import Wrapper, of_kind
from mmrl.teachers.hints import with_hint
from mmrl.utils.errors import at_least_one, not_negative, require

_ATTEMPT = "{attempt}"
_REFLECT = f"An earlier attempt at this was wrong:\n\n{_ATTEMPT}\n\nFind its mistake, and then answer again in full."


class Replay(Wrapper):
    """Gives an all-wrong group right completions from earlier epochs, and an all-right one wrong ones, as in R³.

    They are rescored: one pass gives them the present policy's log-probs, so their ratios start at 1. A record that is
    seldom solved also yields a second prompt, with a past failure to fix. That is context, and its group is on-policy.
    Built from the paper, with mmrl's defaults and wording.

    Args:
        source: Makes the groups. Default: Sampled.
        count: The most completions that a group gains.
        reflect_below: A record reflects if its share of right completions so far is below this. 0 is off.
        reflection: The text that then follows the question, with ``{attempt}`` for the failure.
        capacity: The most records that are remembered, on each rank and in checkpoints.
    """

    traits: Traits = ("reads_correct",)

    def __init__(
        self,
        source: Source | None = None,
        count: int = 2,
        reflect_below: float = 0.25,
        reflection: str = _REFLECT,
        capacity: int = 50_000,
    ) -> None:
        super().__init__(source)
        not_negative(count=count)
        at_least_one(capacity=capacity)
        require(0 <= reflect_below <= 1, f"reflect_below must be from 0 (off) to 1, got {reflect_below}.")
        require(_ATTEMPT in reflection, f"reflection must say where the failure goes. Put {_ATTEMPT} in it.")
        self.count = count
        self.reflect_below = reflect_below
        self.reflection = reflection
        self.needs_adapter = reflect_below > 0
        self._memory = Memory(capacity, max(count, 1))
        self._longest_prompt: int | None = None

    def check(self, module: Run) -> None:
        self._longest_prompt = module.preparer.max_prompt_tokens
        trainer, updates = module.trainer, module.minibatches * module.passes
        data = getattr(trainer, "datamodule", None)
        records, batch = len(getattr(data, "samples", {}).get("train") or ()), getattr(data, "batch_size", 1)
        if trainer.max_epochs == 1 or 0 < trainer.max_steps <= records // (batch * trainer.world_size) * updates:
            rank_zero_warn("Replay acts when a record comes again, and this run has one epoch at most. Train longer.")

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        found = draw.reward(self.source(prompts, draw))
        pairs = [(prompt, self._reflection(prompt, draw)) for prompt in prompts]
        reflected = draw.generate([Request(longer, draw.sampling.group_size) for _, longer in pairs if longer])
        order = [each for pair in pairs for each in pair if each]  # which is then the same on any number of ranks
        return draw.join([found, self._replayed(found, draw), of_kind(reflected, "reflection")], order)

    def _replayed(self, found: Rollouts, draw: Draw) -> Rollouts:
        judged, right = (found.counted & found.trained & ~found.accuracy.isnan()).tolist(), found.correct.tolist()
        chosen: list[tuple[int, Stored]] = []
        for index, rows in found.groups().items():
            verdicts = {right[row] for row in rows if judged[row]}
            if len(verdicts) == 1 and (past := self._memory.records.get(found.prompts[index].seed)):
                others = past.wrong if True in verdicts else past.right
                chosen += [(index, stored) for stored in others[::-1][: self.count]]
        if not chosen:
            return found.select([])
        completions = [ids_of(stored)[: draw.sampling.max_new_tokens] for _, stored in chosen]
        return rollouts_of(
            draw._host.policy,
            found.prompts,
            draw.sampling,
            [Turn(ids, [0.0] * len(ids)) for ids in completions],
            group=torch.tensor([index for index, _ in chosen]),
            kinds=["replayed"] * len(chosen),
            rescored=torch.ones(len(chosen), dtype=torch.bool),
            version=torch.tensor([version for _, (_, version) in chosen]),
        )

    def _reflection(self, prompt: Prompt, draw: Draw) -> Prompt | None:
        past, adapter = self._memory.records.get(prompt.seed), draw._host.policy.adapter
        if not (past and past.wrong and past.passed < self.reflect_below * past.judged):
            return None
        attempt = adapter.tokenizer.decode(ids_of(past.wrong[-1]), skip_special_tokens=True)
        text, host = self.reflection.replace(_ATTEMPT, attempt.strip()), draw._host
        longer, limit = with_hint(prompt, text, adapter), self._longest_prompt or math.inf
        if engine := getattr(host.sampler, "_engine", None):
            limit = min(limit, engine["max_model_len"] - draw.sampling.max_new_tokens)
        host.tally.total("train/reflection_too_long", len(longer) > limit)
        views = prompt.for_teachers.items()
        longer.for_teachers = {view: with_hint(own, text, host.teachers.adapters[view]) for view, own in views}
        return longer if len(longer) <= limit else None

    def after_advantages(self, rollouts: Rollouts, draw: Draw) -> None:
        # Here and not in ``observe``, which does not see the groups that dynamic sampling drops.
        usable = (rollouts.trained & ~rollouts.accuracy.isnan()).tolist()
        rows = [
            row for row, kind in enumerate(rollouts.kinds) if usable[row] and kind not in ("replayed", "reflection")
        ]
        self._memory.add(rollouts, rows, draw._host.ranks)

    def state_dict(self) -> dict[str, Any]:
        return self._memory.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._memory.load_state_dict(state_dict)
