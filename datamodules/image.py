"""The DataModule for images and text."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakSet

from lightning.pytorch import LightningDataModule

from mmrl.records.sample import Sample
from mmrl.utils.errors import ConfigError, RecordError, require

from .layouts.fields import Columns
from .layouts.templates import PromptFormatter
from .loader import PromptLoader
from .media.load_video import ClipReader
from .mixing import open_split
from .prompts import PromptDataset, reject_videos
from .samples import evenly_spaced

Source = list[dict[str, Any] | str] | str

# Records checked before the model loads, and the time that may take. The rest are checked when they are loaded.
_STARTUP_RECORDS, _STARTUP_SECONDS = 20_000, 3.0
_BAD_RECORD_HINT = "`mmrl check` lists every bad record, and --data.on_bad_record skip leaves them out."
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class ImageDataModule(LightningDataModule):
    """Records with one image, several or none.

    Each split is a data file, a folder or glob of them, or a Hugging Face dataset as ``name@split``. A list of these is
    mixed, by weight if they are written as ``{path: ..., weight: ...}``. In Python a split may also be a list of
    records as dicts, a list of samples, or a ``datasets.Dataset``.

    Args:
        train: The training records.
        val: The validation records.
        test: The records for ``mmrl test``.
        predict: The records for ``mmrl predict``. Default: test, or else val.
        media_root: Where relative media paths start. Default: the data file's folder.
        columns: Your own column for each role that has one, such as {prompt: query, answer: label}.
        encoding: The encoding of a text file that has no byte-order mark and is not in UTF-8.
        fetch_urls: Download media that are given as URLs. Otherwise such a record is bad.
        batch_size: Prompts in one rollout, on each rank.
        val_batch_size: Prompts in one batch of the other splits. Default: batch_size.
        system_prompt: A system message for the records that have none.
        prompt_template: Jinja, or a file of it, that rewrites the last user message, which it gets as ``content``.
        shuffle: Whether the training records come in a new order each epoch.
        num_workers: Processes that decode and resize media ahead of the step.
        on_bad_record: Stop the run, or skip the record with a warning and count it.
        qwen_vl_utils: Take a Qwen model's image sizes and video frames from qwen-vl-utils, as at inference.
    """

    def __init__(
        self,
        train: Source | None = None,
        val: Source | None = None,
        test: Source | None = None,
        predict: Source | None = None,
        *,
        media_root: str | None = None,
        columns: dict[str, str | None] | None = None,
        encoding: str | None = None,
        fetch_urls: bool = False,
        batch_size: int = 8,
        val_batch_size: int | None = None,
        system_prompt: str | None = None,
        prompt_template: str | None = None,
        shuffle: bool = True,
        num_workers: int = 2,
        on_bad_record: Literal["stop", "skip"] = "stop",
        qwen_vl_utils: bool = False,
    ) -> None:
        super().__init__()
        self.sources: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict or test or val}
        self.media_root = media_root
        self.columns = Columns(columns).mapping
        self.encoding = encoding
        self.fetch_urls = fetch_urls
        self.batch_size = batch_size
        self.val_batch_size = batch_size if val_batch_size is None else val_batch_size
        require(min(self.batch_size, self.val_batch_size) >= 1, "batch_size and val_batch_size must be at least 1.")
        require(num_workers >= 0, f"num_workers must not be negative, got {num_workers}.")
        self.formatter = PromptFormatter(system_prompt, prompt_template)
        self.shuffle = shuffle
        self.num_workers = num_workers
        require(on_bad_record in ("stop", "skip"), f"on_bad_record must be stop or skip, got {on_bad_record!r}.")
        self.skip_bad = on_bad_record == "skip"
        self.qwen_vl_utils = qwen_vl_utils
        self.clip_reader: ClipReader | None = None
        self.samples: dict[str, Sequence[Sample]] = {}
        self._loaders: WeakSet[PromptLoader] = WeakSet()

    def setup(self, stage: str) -> None:
        needed = _SPLITS[stage][0]
        require(self.sources[needed] is not None, f"There is no data to {stage} on. Set --data.{needed}.")
        for split in _SPLITS[stage]:
            if self.sources[split] is not None and split not in self.samples:
                samples = self._read(split)
                self._check_records(samples)
                self.samples[split] = samples

    def _read(self, split: str) -> Sequence[Sample]:
        options = {"columns": self.columns, "encoding": self.encoding, "fetch_urls": self.fetch_urls}
        return open_split(self.sources[split], split, media_root=self.media_root, **options)

    def _check_records(self, samples: Sequence[Sample]) -> None:
        # In rounds that each span the dataset, so that all of it is covered whenever the time runs out.
        indices = evenly_spaced(len(samples), _STARTUP_RECORDS)
        stride = 1 + len(indices) // 1000
        deadline, errors = time.monotonic() + _STARTUP_SECONDS, []
        for count, index in enumerate(index for first in range(stride) for index in indices[first::stride]):
            try:
                sample = samples[index]  # reading a record checks it, and that its files exist
                if self.clip_reader is None:
                    reject_videos(sample)
            except RecordError as error:
                if not self.skip_bad:
                    raise RecordError(f"{error} {_BAD_RECORD_HINT}") from None
                errors.append(error)
            if count >= 100 and time.monotonic() > deadline:
                break
        if len(errors) == len(samples) or len(errors) > max(99, count):
            raise RecordError(f"Every record that was tried is bad, so there is none to use. {errors[0]}")

    def _dataset(self, samples: Sequence[Sample], preparer: Any) -> PromptDataset:
        if self.qwen_vl_utils and preparer is not None:
            preparer = replace(preparer, qwen_vl_utils=True)
        return PromptDataset(samples, self.formatter, preparer, self.skip_bad, self.clip_reader, self.fetch_urls)

    def train_dataloader(self) -> PromptLoader:
        return self._loader("train")

    def val_dataloader(self) -> PromptLoader | list[PromptLoader]:
        return self._loader("val") if "val" in self.samples else []

    def test_dataloader(self) -> PromptLoader:
        return self._loader("test")

    def predict_dataloader(self) -> PromptLoader:
        return self._loader("predict")

    def _loader(self, split: str) -> PromptLoader:
        module, training = self.trainer and self.trainer.lightning_module, split == "train"
        preparer: Any = (training and getattr(module, "train_preparer", None)) or getattr(module, "preparer", None)
        if self.trainer is None or preparer is None:
            raise ConfigError("Prompts are prepared for a model, so give this DataModule to a Trainer with one.")
        dataset = self._dataset(self.samples[split], preparer)
        size = self.batch_size if training else self.val_batch_size
        loader = PromptLoader(dataset, self.trainer, size, training, training and self.shuffle, self.num_workers)
        self._loaders.add(loader)
        return loader

    def teardown(self, stage: str) -> None:
        for loader in self._loaders:
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")
