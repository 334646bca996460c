"""Tries a run's rewards on the reference answers. One that scores those badly will teach the wrong thing."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import MMRLError, RecordError, RewardError

from ..prompts import PromptDataset
from ..samples import evenly_spaced

# A reward may insist on any of the usual answer formats, so each is tried and the best score counts.
_ANSWER_FORMATS = (
    "ANSWER",
    "<think>Let me see.</think><answer>ANSWER</answer>",
    "<think>Let me see.</think> \\boxed{ANSWER}",
    "Let me see.</think><answer>ANSWER</answer>",
    "Let me see.</think> \\boxed{ANSWER}",
)


@dataclass
class RewardReport:
    """For each reward, its best score on each record that it applies to, and the records on which one failed."""

    scores: dict[str, dict[str, float]]
    judges: list[str]
    tried: int = 0
    problems: list[dict[str, str]] = field(default_factory=list)

    def lines(self) -> list[str]:
        lines = []
        for name, scores in self.scores.items() if self.tried else ():
            if not scores:
                lines.append(f"{name} applies to none of the {self.tried} reference answers tried")
                continue
            line = f"{name} gives {len(scores)} reference answer(s) a mean of {sum(scores.values()) / len(scores):.3g}"
            if name in self.judges and (low := [where for where, score in scores.items() if score < 1 - 1e-6]):
                line += f"; {len(low)} score under 1, such as {low[0]}"
            lines.append(line)
        return lines or ["no record has a reference answer that the rewards could score"]


def try_rewards(rewards: Any, dataset: PromptDataset, most: int) -> RewardReport:
    """Score the answers of up to ``most`` records, spread over the dataset."""
    assert dataset.preparer is not None
    tokenizer = dataset.preparer.adapter.tokenizer
    report = RewardReport({name: {} for name in rewards.rewards}, rewards.judges)
    try:
        for index in evenly_spaced(len(dataset), most):
            prompt = dataset[index]
            if isinstance(prompt, MMRLError) and not isinstance(prompt, RecordError):
                raise prompt
            if not isinstance(prompt, Prompt) or prompt.sample.answer is None:
                continue
            texts = [form.replace("ANSWER", prompt.sample.answer) for form in _ANSWER_FORMATS]
            rollouts = _as_rollouts(prompt, texts, tokenizer)
            try:
                rewards(rollouts, tokenizer)
            except RewardError as error:
                report.problems.append({"record": prompt.sample.where, "message": str(error)})
                continue
            report.tried += 1
            for name, scores in report.scores.items():
                if given := [score for score in rollouts.rewards[name].tolist() if not math.isnan(score)]:
                    scores[prompt.sample.where] = max(given)
    finally:
        rewards.close()
    return report


def _as_rollouts(prompt: Prompt, texts: list[str], tokenizer: Any) -> Rollouts:
    texts = [text.encode(errors="replace").decode() for text in texts]
    ids = [torch.tensor(each, dtype=torch.long) for each in tokenizer(texts, add_special_tokens=False)["input_ids"]]
    padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return Rollouts(
        prompts=[prompt],
        group=torch.zeros(len(texts), dtype=torch.long),
        completion_ids=padded,
        completion_mask=torch.arange(padded.shape[1]) < torch.tensor([len(each) for each in ids])[:, None],
        texts=texts,
    )
