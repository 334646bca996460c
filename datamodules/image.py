"""The DataModule for images and text."""

import time
import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any, Literal, Self, get_args
from weakref import WeakSet

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info

from mmrl.records.sample import Sample
from mmrl.training.sets import EvalSet, MediaCheck
from mmrl.utils.errors import ConfigError, RecordError, require

from .curriculum import Curriculum, Stages
from .evaluation import CheckedDataset, SetLoader
from .layouts.fields import Columns
from .layouts.templates import PromptFormatter
from .loader import PromptLoader
from .media.load_image import load_image
from .media.load_video import ClipReader
from .mixing import open_split
from .prompts import PromptDataset, reject_videos
from .samples import evenly_spaced
from .sets import is_named, missing_column, parse_set

Source = list[dict[str, Any] | str] | str
Sets = Source | dict[str, Any]

# Records checked before the model loads, and the time that may take. The rest are checked when they are loaded.
_STARTUP_RECORDS, _STARTUP_SECONDS = 20_000, 3.0
_BAD_RECORD_HINT = "`mmrl check` lists every bad record, and --data.on_bad_record skip leaves them out."
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class ImageDataModule(LightningDataModule):
    """Records with one image, several or none.

    Each split is a data file, a folder or glob of them, or a Hugging Face dataset as ``name@split``. A list of these is
    mixed, by weight if they are written as ``{path: ..., weight: ...}``. In Python a split may also be a list of
    records as dicts, a list of samples, or a ``datasets.Dataset``.

    The held-out splits may be sets by name, each scored apart: ``{mmmu: a.jsonl, ocr: {path: b.jsonl, rewards: ...}}``.

    Args:
        train: The training records.
        val: The validation records.
        test: The records for ``mmrl test``.
        predict: The records for ``mmrl predict``. Default: test, or else val.
        media_root: Where relative media paths start. Default: the data file's folder.
        columns: Your own column for each role that has one, such as {prompt: query, answer: label}.
        encoding: The encoding of a text file that has no byte-order mark and is not in UTF-8.
        fetch_urls: Download media that are given as URLs. Otherwise such a record is bad.
        answer_index_base: Where the answer to a multiple-choice question is a bare number, the first option's: 0 or 1.
        continue_final_message: Have the model go on from an assistant turn that closes a prompt.
        batch_size: Prompts in one rollout, on each rank.
        val_batch_size: Prompts in one batch of the other splits. Default: batch_size.
        system_prompt: A system message for the records that have none.
        prompt_template: Jinja, or a file of it, that rewrites the last user message, which it gets as ``content``.
        shuffle: Whether the training records come in a new order each epoch.
        curriculum: Train in stages, by a score for each record: from a file of ``mmrl difficulty``, or a column.
        num_workers: Processes that decode and resize media ahead of the step.
        on_bad_record: Stop the run, or skip the record with a warning and count it.
        group_by: A column of the held-out records. Each of its values gets scores of its own.
        media_checks: Also score the held-out records with their media hidden (black), or their frames shuffled.
        qwen_vl_utils: Take a Qwen model's image sizes and video frames from qwen-vl-utils, as at inference.
    """

    # The options that a named set may have for itself.
    _SET_OPTIONS: tuple[str, ...] = (
        *("media_root", "columns", "encoding", "system_prompt", "prompt_template"),
        *("answer_index_base", "continue_final_message"),
    )

    def __init__(
        self,
        train: Source | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        predict: Sets | None = None,
        *,
        media_root: str | None = None,
        columns: dict[str, str | None] | None = None,
        encoding: str | None = None,
        fetch_urls: bool = False,
        answer_index_base: int | None = None,
        continue_final_message: bool = False,
        batch_size: int = 8,
        val_batch_size: int | None = None,
        system_prompt: str | None = None,
        prompt_template: str | None = None,
        shuffle: bool = True,
        curriculum: Curriculum | None = None,
        num_workers: int = 2,
        on_bad_record: Literal["stop", "skip"] = "stop",
        group_by: str | None = None,
        media_checks: list[MediaCheck] | None = None,
        qwen_vl_utils: bool = False,
    ) -> None:
        super().__init__()
        self.sources: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict or test or val}
        self.media_root = media_root
        self.columns = Columns(columns).mapping
        self.encoding = encoding
        self.fetch_urls = fetch_urls
        self.answer_index_base = answer_index_base
        self.continue_final_message = continue_final_message
        self.batch_size = batch_size
        self.val_batch_size = batch_size if val_batch_size is None else val_batch_size
        require(min(self.batch_size, self.val_batch_size) >= 1, "batch_size and val_batch_size must be at least 1.")
        require(num_workers >= 0, f"num_workers must not be negative, got {num_workers}.")
        self.formatter = PromptFormatter(system_prompt, prompt_template)
        self.shuffle = shuffle
        self.curriculum = Curriculum(**curriculum) if isinstance(curriculum, dict) else curriculum
        self.num_workers = num_workers
        require(on_bad_record in ("stop", "skip"), f"on_bad_record must be stop or skip, got {on_bad_record!r}.")
        self.skip_bad = on_bad_record == "skip"
        self.group_by = group_by
        self.media_checks = list(dict.fromkeys(media_checks or []))
        require(
            set(self.media_checks) <= set(get_args(MediaCheck)),
            f"media_checks must be a list of hidden, shuffled or both, got {media_checks!r}.",
        )
        self.qwen_vl_utils = qwen_vl_utils
        self.clip_reader: ClipReader | None = None
        self.samples: dict[str, Sequence[Sample]] = {}
        self._stages: Stages | None = None
        self._loaders: WeakSet[PromptLoader] = WeakSet()
        self._set = EvalSet(group_by=group_by)
        self._sets: dict[str, Sequence[ImageDataModule]] = {}

    def setup(self, stage: str) -> None:
        needed = _SPLITS[stage][0]
        require(self.sources[needed] is not None, f"There is no data to {stage} on. Set --data.{needed}.")
        require(
            "shuffled" not in self.media_checks or self.clip_reader is not None,
            "media_checks has shuffled, but only a video has frames to shuffle. Use --data VideoDataModule, or hidden.",
        )
        for split in _SPLITS[stage]:
            if self.sources[split] is not None and split not in self._sets:
                sets = self._sets_of(split)
                for each in sets:
                    samples = each._read(split)
                    each._check_records(samples)
                    each.samples[split] = samples
                if split in ("val", "test"):
                    self._check_categories(sets, split)
                if split == "train":
                    self._set_stages()
                self._sets[split] = sets

    def _set_stages(self) -> None:
        if self.curriculum:
            self._stages = Stages(self.curriculum, self.samples["train"], self.skip_bad, self.encoding)

    def _sets_of(self, split: str) -> list[Self]:
        """For each named set, a copy that has its source and its options. Without names, this DataModule alone."""
        if not is_named(source := self.sources[split]):
            return [self]
        require(split != "train", "train takes no names. To mix datasets, list them: [a.jsonl, b.jsonl].")
        require(len(source) > 0, f"{split} names no set. Write it as {{mmmu: a.jsonl, mathvista: b.json}}.")
        sets = []
        for name, entry in source.items():
            own = copy(self)
            try:
                path, own._set, options = parse_set(name, entry, self._SET_OPTIONS, self.group_by)
                own.sources, own.samples = {split: path}, {}
                own._override(options)
            except ConfigError as error:
                raise ConfigError(f"The set {name!r} of {split}: {error}") from error
            sets.append(own)
        return sets

    def _override(self, options: dict[str, Any]) -> None:
        for name in options.keys() & {"media_root", "encoding", "system_prompt", "prompt_template"}:
            require(
                isinstance(options[name], str | PathLike | None), f"its {name} must be text, got {options[name]!r}."
            )
        self.media_root = options.get("media_root", self.media_root)
        self.columns = Columns(options.get("columns", self.columns)).mapping
        self.encoding = options.get("encoding", self.encoding)
        self.answer_index_base = options.get("answer_index_base", self.answer_index_base)
        self.continue_final_message = options.get("continue_final_message", self.continue_final_message)
        self.formatter = PromptFormatter(
            options.get("system_prompt", self.formatter.system_prompt),
            options.get("prompt_template", self.formatter.template),
        )

    def _check_categories(self, sets: list[Self], split: str) -> None:
        """Benchmarks name their columns differently, so the DataModule's own ``group_by`` need not fit them all."""
        grouped = [(each, each._set.group_by) for each in sets if each._set.group_by is not None]
        lacking = [(each, why) for each, name in grouped if (why := missing_column(each.samples[split], name))]
        for each, why in lacking:
            problem = f"For group_by, the records of {each._set.name or split} have {why}"
            require(each._set.group_by == self.group_by and len(lacking) < len(grouped), problem)
            warnings.warn(f"{problem} Give that set its own group_by, or null.", stacklevel=1)
            each._set = replace(each._set, group_by=None)

    def _read(self, split: str) -> Sequence[Sample]:
        options = {"columns": self.columns, "encoding": self.encoding, "fetch_urls": self.fetch_urls}
        options |= {name: getattr(self, name) for name in ("answer_index_base", "continue_final_message")}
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
        if preparer is not None:
            resizes = self.qwen_vl_utils or preparer.qwen_vl_utils
            preparer = replace(preparer, qwen_vl_utils=resizes, read_image=load_image, clip_reader=self.clip_reader)
        return PromptDataset(samples, self.formatter, preparer, self.skip_bad, self.clip_reader, self.fetch_urls)

    def train_dataloader(self) -> PromptLoader:
        dataset = self._dataset(self.samples["train"], self._preparer("train_preparer", "preparer"))
        loader = self._open(PromptLoader, dataset, training=True)
        if own := self.curriculum:
            rank_zero_info(
                f"Curriculum: {own.stages} stages by {own.by}, of {len(loader) / own.stages:,.1f} batches each"
            )
        return loader

    def val_dataloader(self) -> PromptLoader | list[PromptLoader]:
        return self._held_out("val") if "val" in self._sets else []

    def test_dataloader(self) -> PromptLoader | list[PromptLoader]:
        return self._held_out("test")

    def predict_dataloader(self) -> PromptLoader | list[PromptLoader]:
        return self._held_out("predict")

    def _held_out(self, split: str) -> PromptLoader | list[PromptLoader]:
        """A loader for each set, and another for each of its media checks."""
        checks, loaders = [] if split == "predict" else self.media_checks, []
        for each in self._sets[split]:
            dataset = each._dataset(each.samples[split], self._preparer("preparer"))
            for media in (None, *checks):
                own = CheckedDataset(**vars(dataset), media=media) if checks else dataset
                loaders.append(self._open(SetLoader, own, training=False))
                loaders[-1].of = replace(each._set, media=media)
        for loader in loaders:
            loader.keeps_workers = len(loaders) == 1  # or a suite of benchmarks would leave dozens of them idle
        return loaders[0] if len(loaders) == 1 else loaders

    def _preparer(self, *names: str) -> Any:
        module = self.trainer and self.trainer.lightning_module
        preparer = next(filter(None, (getattr(module, name, None) for name in names)), None)
        require(
            preparer is not None, "Prompts are prepared for a model, so give this DataModule to a Trainer with one."
        )
        return preparer

    def _open(self, kind: type[PromptLoader], dataset: PromptDataset, training: bool) -> Any:
        assert self.trainer is not None
        size, stages = (self.batch_size, self._stages) if training else (self.val_batch_size, None)
        loader = kind(dataset, self.trainer, size, training, training and self.shuffle, self.num_workers, stages)
        self._loaders.add(loader)
        return loader

    def teardown(self, stage: str) -> None:
        for loader in self._loaders:
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")
