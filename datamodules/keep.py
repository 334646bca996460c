"""Turns the correct completions of a ``predict`` run into records for supervised training."""

import io
import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.sample import Sample
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import MMRLError, RecordError, require
from mmrl.utils.formats import check_format

from .image import ImageDataModule
from .media.load_image import load_image

# A prompt template may read these.
_COLUMNS = ("problem_type", "data_source")


class Keeper:
    """Scores a run's predictions with its own rewards.

    Args:
        module: The run's LightningModule. Its weights are not loaded.
        data: The run's DataModule.
        media: The folder for media that a dataset holds within itself.
        most: Distinct completions to keep for each record. None is all.

    Attributes:
        counts: Of records and completions, by what became of them.
    """

    def __init__(self, module: Any, data: ImageDataModule, media: Path, most: int | None) -> None:
        self.module, self.data, self.media, self.most = module, data, media, most
        self.counts: Counter[str] = Counter()

    def records(self, predictions: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """A record for each prediction that has a correct completion."""
        waiting: dict[tuple[str, str], deque[dict[str, Any]]] = defaultdict(deque)
        for prediction in predictions:
            require(
                "episodes" not in prediction,
                "mmrl keep cannot keep episodes, since predictions.jsonl lacks the media that came back and the "
                "environments that scored them. Predict without --model.tools and --model.environment_factory.",
            )
            waiting[prediction.get("set", ""), prediction["id"]].append(prediction)
        for own in self.data._sets_of("predict"):
            dataset = own._dataset(own._read("predict"), self.module.preparer)
            rewards = own._set.rewards or self.module.rewards
            try:
                for index in range(len(dataset)):
                    try:
                        sample = dataset.samples[index]
                    except RecordError:  # the run skipped it too, or else its prediction is left waiting
                        continue
                    queue = waiting[own._set.name, sample.id]
                    prompt = dataset[index] if queue else None
                    if isinstance(prompt, Prompt) and (texts := self._correct(prompt, queue.popleft(), rewards)):
                        yield self._record(sample, own._set.name, texts)
            finally:
                rewards.close()
        for queue in filter(None, waiting.values()):
            raise MMRLError(
                f"The run predicted the record {queue[0]['id']!r}, which its data no longer has, or which is now bad. "
                "Put the data back as it was, or run `mmrl predict` again."
            )

    def _correct(self, prompt: Prompt, prediction: dict[str, Any], rewards: RewardSet) -> list[str]:
        require(
            prompt.sample.question == prediction["question"],
            f"{prompt.sample.where}: its question has changed since the run. Put it back, or run `mmrl predict` again.",
        )
        tokenizer, limit = self.module.preparer.adapter.tokenizer, self.module.sampling.max_new_tokens
        texts = prediction["completions"]
        ids = [
            torch.tensor([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]) for text in texts
        ]
        lengths, padded = torch.tensor([len(each) for each in ids]), pad_sequence(ids, batch_first=True)
        rollouts = Rollouts(
            prompts=[prompt],
            group=torch.zeros_like(lengths),
            completion_ids=padded,
            completion_mask=torch.arange(padded.shape[1]) < lengths[:, None],
            # Version 1 of predictions.jsonl does not say which were truncated.
            truncated=torch.tensor(prediction["truncated"]) if "truncated" in prediction else lengths > limit,
            texts=list(texts),
            sampling=Sampling(len(texts), max_new_tokens=limit),
        )
        rewards(rollouts, tokenizer)
        kept: dict[str, None] = {}
        flags = (*rewards.passed(rollouts), rollouts.truncated)
        for text, judged, correct, truncated in zip(texts, *(each.tolist() for each in flags), strict=True):
            reasons = {
                "truncated": truncated,
                "not judged": not judged,
                "wrong": not (correct and text.strip()),
                "repeated": text.strip() in kept,
                "over --max_per_record": len(kept) == self.most,
                "kept": True,
            }
            self.counts[fate := next(name for name, applies in reasons.items() if applies)] += 1
            if fate == "kept":
                kept[text.strip()] = None
        return list(kept)

    def _record(self, sample: Sample, name: str, texts: list[str]) -> dict[str, Any]:
        images = [self._stored(source) for source in sample.images]
        for index, options in sample.image_options.items():
            images[index] = {"image": images[index], **options}
        record = {
            "id": f"{name}/{sample.id}" if name else sample.id,
            "prompt": sample.messages,
            "images": images,
            "videos": [self._stored(source, video=True) for source in sample.videos],
            "answer": sample.answer,
            "response": texts,
            **{column: sample.columns.get(column) for column in _COLUMNS},
        }
        return {key: value for key, value in record.items() if value not in (None, [])}

    def _stored(self, source: Any, video: bool = False) -> Any:
        """A path stays as it is. What the dataset held within itself becomes a file."""
        if isinstance(source, str | Path):
            return str(source)
        if isinstance(source, Mapping):
            return {**source, "video": self._stored(source["video"], video)}
        if isinstance(source, list):
            return list(map(self._stored, source))
        if isinstance(source, bytes):
            suffix = "video" if video else str(Image.open(io.BytesIO(source)).format).lower()
        else:
            load_image(source).save(buffer := io.BytesIO(), "png")
            source, suffix = buffer.getvalue(), "png"
        self.media.mkdir(parents=True, exist_ok=True)
        (path := self.media / f"{blake2b(source, digest_size=12).hexdigest()}.{suffix}").write_bytes(source)
        return f"{self.media.name}/{path.name}"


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
