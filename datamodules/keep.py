"""Turns the correct completions of a ``predict`` run into records for supervised training."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from PIL import Image

from mmrl.records.sample import Sample
from mmrl.rewards.runtime.completions import prefix_of

from .media.load_image import load_image
from .predictions import Scored

# A prompt template may read these.
_COLUMNS = ("problem_type", "data_source")


class Keeper:
    """Chooses among scored completions.

    Args:
        media: The folder for media that a dataset holds within itself.
        most: Distinct completions to keep for each record. None is all.

    Attributes:
        counts: Of records and completions, by what became of them.
    """

    def __init__(self, media: Path, most: int | None) -> None:
        self.media, self.most = media, most
        self.counts: Counter[str] = Counter()

    def records(self, predictions: Iterable[Scored]) -> Iterator[dict[str, Any]]:
        """A record for each prediction that has a correct completion. Its responses start with any reply prefix."""
        for each in predictions:
            if texts := self._correct(each):
                yield self._record(each.sample, each.id, texts)

    def _correct(self, prediction: Scored) -> list[str]:
        kept: dict[str, None] = {}
        rollouts, prefix = prediction.rollouts, prefix_of(prediction.rollouts.prompts[0].sample)
        for text, correct, truncated in zip(
            rollouts.texts, prediction.correct, rollouts.truncated.tolist(), strict=True
        ):
            reply = prefix + text.rstrip() if prefix else text.strip()
            reasons = {
                "truncated": truncated,
                "not judged": correct is None,
                "wrong": not (correct and text.strip()),
                "repeated": reply in kept,
                "over --max_per_record": len(kept) == self.most,
                "kept": True,
            }
            self.counts[fate := next(name for name, applies in reasons.items() if applies)] += 1
            if fate == "kept":
                kept[reply] = None
        return list(kept)

    def _record(self, sample: Sample, name: str, texts: list[str]) -> dict[str, Any]:
        images = [self._stored(source) for source in sample.images]
        for index, options in sample.image_options.items():
            images[index] = {"image": images[index], **options}
        record = {
            "id": name,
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
