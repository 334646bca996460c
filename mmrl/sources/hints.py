"""Completions that start with a part of the worked solution."""

import re
import warnings
from collections.abc import Callable, Sequence

import torch

from mmrl.policy.adapters import Adapter
from mmrl.policy.responses import response_ids
from mmrl.records.part import Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.rewards.commitment import ANSWER_IS
from mmrl.rewards.extract import reference_answer
from mmrl.samplers.branches import Branch
from mmrl.sources.base import Draw, Source
from mmrl.sources.wrapper import Wrapper, of_kind, share_of_group
from mmrl.utils.errors import RecordError, not_negative, require
from mmrl.utils.seeds import generator
from mmrl.utils.token_offsets import token_ends

_ANSWER_MARK = re.compile(rf"<answer>|\\boxed|^####|{ANSWER_IS}", re.IGNORECASE | re.MULTILINE)


class SolutionHints(Wrapper):
    """After the plain part of a group, samples on from the start of the solution. A harder record gets more of it.

    A hint's tokens are rescored: the policy's own log-probs stand for the sampler's, so they get likelihood training,
    weighted by the advantage, and none where that is negative. What follows them is on-policy. The schedule is ADHint's
    by a third party's notes, without its weights, and the defaults are mmrl's.

    Args:
        source: Makes the plain part. Default: Sampled.
        share: Of each group, the part that is hinted.
        least: The share of the solution's tokens that is given if the plain part is all right.
        most: And if it is all wrong. A hint always ends before the final answer.
        noise: The share is moved at random by up to this much.
        column: The records' column that holds the solution. Default: their response, or else ``solution``.
    """

    traits: Traits = ("reads_correct",)

    def __init__(
        self,
        source: Source | None = None,
        share: float = 0.5,
        least: float = 0.0,
        most: float = 0.2,
        noise: float = 0.01,
        column: str | None = None,
    ) -> None:
        super().__init__(source)
        require(0 <= share < 1, f"share must be at least 0 and below 1, got {share}. The plain part sets the hint.")
        require(0 <= least <= most <= 1, f"least and most must rise within 0 to 1, got {least} and {most}.")
        not_negative(noise=noise)
        self.share = share
        self.least = least
        self.most = most
        self.noise = noise
        self.column = column
        self._warned: set[str] = set()

    def check(self, module: Run) -> None:
        self._check_share(self.share, module)

    def _needs_records(self) -> tuple[Callable[[Sample], object], str]:
        return self._working, (
            "starts completions with a worked solution, and the training records have none that goes beyond the "
            "answer. Name its column in --model.source.column."
        )

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        count = share_of_group(self.share, draw) if self.most else 0
        solutions = [self._ids(prompt, draw._host.policy.adapter) if count else [] for prompt in prompts]
        if not any(solutions):
            return self.source(prompts, draw)
        plain = draw.reward(self._inner(prompts, draw, [count * bool(ids) for ids in solutions]))
        accuracy = plain.accuracy.clamp(0, 1).masked_fill(~plain.counted, torch.nan).cpu()
        known = {id(plain.prompts[index]): accuracy[rows].nanmean() for index, rows in plain.groups().items()}
        branches = []
        for prompt, ids in (each for each in zip(prompts, solutions, strict=True) if each[1]):
            difficulty = 1 - float(known[id(prompt)].nan_to_num(0))
            branches.append(Branch(prompt, self._hint(prompt, ids, difficulty, draw), count, seed=1))
            plain.log("hint_tokens", len(branches[-1].start))
        return draw.join([plain, of_kind(draw.branch(branches), "hinted")], prompts)

    def after_advantages(self, rollouts: Rollouts, draw: Draw) -> None:
        hinted = rollouts.counted.new_tensor([kind == "hinted" for kind in rollouts.kinds])
        rollouts.loss_mask &= rollouts.sampled | ~(hinted & (rollouts.advantage < 0))[:, None]

    def _ids(self, prompt: Prompt, adapter: Adapter) -> list[int]:
        """The solution's, or none if it gives no hint. The record is fit to train on all the same."""
        try:
            sample = prompt.sample
            return response_ids(adapter, prompt, self._solution(sample)).tolist() if self._working(sample) else []
        except RecordError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                warnings.warn(f"No hints for {error}", stacklevel=1)
            return []

    def _hint(self, prompt: Prompt, ids: list[int], difficulty: float, draw: Draw) -> list[int]:
        adapter = draw._host.policy.adapter
        text = adapter.tokenizer.decode(ids, skip_special_tokens=True)
        limit = _answer_starts(text, prompt.sample)
        before_answer = sum(end <= limit for end in token_ends(adapter.tokenizer, ids, text))
        moved = 2 * float(torch.rand((), generator=generator(draw.sampling.seed, "hint", prompt.seed))) - 1
        share = max(0, self.least + (self.most - self.least) * difficulty + self.noise * moved)
        return ids[: min(round(share * len(ids)), before_answer, len(ids) - 1, draw.sampling.max_new_tokens - 1)]

    def _solution(self, sample: Sample) -> str:
        if not self.column and sample.responses:
            return sample.responses[0].text
        name = self.column or "solution"
        value = sample.columns.get(name)
        if isinstance(value, list | dict):
            raise RecordError(f"{sample.where}: its {name!r} is a {type(value).__name__}. Give the solution as text.")
        return value if isinstance(value, str) else ""

    def _working(self, sample: Sample) -> str:
        """What the solution has ahead of its final answer."""
        solution = self._solution(sample)
        return solution[: _answer_starts(solution, sample)].strip()


def _answer_starts(solution: str, sample: Sample) -> int:
    """At the first mark of a final answer, or else where the reference last stands, or else at the end."""
    if mark := _ANSWER_MARK.search(solution):
        return mark.start()
    place = solution.rfind(reference_answer(sample) or solution[-1:])
    return len(solution) if place < 0 else place
