"""Reads the completions of a ``predict`` run back beside their records, and scores them with the run's own rewards."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.sample import Sample
from mmrl.utils.errors import MMRLError, RecordError, require
from mmrl.utils.formats import check_format

from .image import ImageDataModule


@dataclass
class Scored:
    """One record's completions.

    Attributes:
        id: The record's, after the name of its set if that has one.
        sample: The record as the dataset has it, before any prompt template.
        rollouts: With their rewards.
        correct: For each completion. None where no reward gave a verdict.
    """

    id: str
    sample: Sample
    rollouts: Rollouts
    correct: list[bool | None]


def scored(module: Any, data: ImageDataModule, predictions: list[dict[str, Any]]) -> Iterator[Scored]:
    """Each prediction, in the order of the data. The weights of ``module``, the run's, are not loaded."""
    waiting: dict[tuple[str, str], deque[dict[str, Any]]] = defaultdict(deque)
    for prediction in predictions:
        require(
            "episodes" not in prediction,
            "Episodes cannot be read back, since predictions.jsonl lacks the media that came back and the "
            "environments that scored them. Predict without --model.tools and --model.environment_factory.",
        )
        waiting[prediction.get("set", ""), prediction["id"]].append(prediction)
    for own in data._sets_of("predict"):
        dataset = own._dataset(own._read("predict"), module.preparer)
        name, rewards = own._set.name, own._set.rewards or module.rewards
        try:
            for index in range(len(dataset)):
                try:
                    sample = dataset.samples[index]
                except RecordError:  # the run skipped it too, or else its prediction is left waiting
                    continue
                queue = waiting[name, sample.id]
                if queue and isinstance(prompt := dataset[index], Prompt):
                    rollouts = _rollouts(module, prompt, queue.popleft())
                    rewards(rollouts, module.preparer.adapter.tokenizer)
                    verdicts = zip(*(flags.tolist() for flags in rewards.passed(rollouts)), strict=True)
                    correct = [passed if judged else None for judged, passed in verdicts]
                    yield Scored(f"{name}/{sample.id}" if name else sample.id, sample, rollouts, correct)
        finally:
            rewards.close()
    for queue in filter(None, waiting.values()):
        raise MMRLError(
            f"The run predicted the record {queue[0]['id']!r}, which its data no longer has, or which is now bad. "
            "Put the data back as it was, or run `mmrl predict` again."
        )


def _rollouts(module: Any, prompt: Prompt, prediction: dict[str, Any]) -> Rollouts:
    require(
        prompt.sample.question == prediction["question"],
        f"{prompt.sample.where}: its question has changed since the run. Put it back, or run `mmrl predict` again.",
    )
    tokenizer, limit = module.preparer.adapter.tokenizer, module.sampling.max_new_tokens
    texts = prediction["completions"]
    ids = [torch.tensor([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]) for text in texts]
    lengths, padded = torch.tensor([len(each) for each in ids]), pad_sequence(ids, batch_first=True)
    return Rollouts(
        prompts=[prompt],
        group=torch.zeros_like(lengths),
        completion_ids=padded,
        completion_mask=torch.arange(padded.shape[1]) < lengths[:, None],
        # Version 1 of predictions.jsonl does not say which were truncated.
        truncated=torch.tensor(prediction["truncated"]) if "truncated" in prediction else lengths > limit,
        texts=list(texts),
        sampling=Sampling(len(texts), max_new_tokens=limit),
    )


def read_predictions(path: Path) -> list[dict[str, Any]]:
    predictions = []
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                predictions += [json.loads(line)] if line.strip() else []
            except ValueError:
                raise MMRLError(
                    f"{path}:{number} is not JSON; the run may have been cut off. Delete that line."
                ) from None
            check_format(predictions[-1].get("format_version", 1) if predictions else 1, str(path))
    return predictions
