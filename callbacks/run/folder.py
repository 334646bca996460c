"""Opens the run folder: writes its config, and takes a resumed run's logs back to the checkpoint."""

import fcntl
import json
import mmap
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from mmrl.utils.errors import ConfigError
from mmrl.utils.files import atomic_write

from .metrics_file import RunLogger


class RunFolder(Callback):
    """The ``mmrl`` command's stand-in for Lightning's ``SaveConfigCallback``.

    Args:
        logger: Its folder is the run folder.
        config: The text of ``config.yaml``.
        hyperparameters: What the loggers get beside the model's own, or None for them to get none.
        resumed: Whether the folder is that of the checkpoint which the run starts from.
    """

    def __init__(self, logger: RunLogger, config: str, hyperparameters: dict[str, Any] | None, resumed: bool) -> None:
        self.logger = logger
        self.config = config
        self.hyperparameters = hyperparameters
        self.resumed = resumed
        self._lock: int | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if trainer.is_global_zero:
            self._hold()
            if not self.resumed:
                self._write_config()
            for logger in trainer.loggers if self.hyperparameters is not None else ():
                logger.log_hyperparams({**pl_module.hparams, **(self.hyperparameters or {})})

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Not in setup, so that a run which cannot resume leaves the folder as it was.
        if self.resumed and trainer.is_global_zero:
            self._write_config()
            self._rewind(trainer.global_step)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._lock is not None:
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked process has a copy, which closing would leave locked
            os.close(self._lock)
            self._lock = None

    on_exception = teardown

    def _hold(self) -> None:
        self._lock = os.open(self.logger.log_dir, os.O_RDONLY)
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"The run in {self.logger.log_dir} is still going. Stop it first, or give this one a --run_name."
                ) from None

    def _write_config(self) -> None:
        with atomic_write(Path(self.logger.log_dir, "config.yaml")) as temporary:
            temporary.write_text(self.config, "utf-8")

    def _rewind(self, step: int) -> None:
        """Set aside what was logged after the checkpoint, which is about to be logged again."""
        metrics, aside = self.logger.experiment, Path(self.logger.log_dir, "superseded", time.strftime("%Y%m%d-%H%M%S"))
        every_row = metrics.read()
        rows = [row for row in every_row if int(row["step"]) <= step]
        if len(rows) < len(every_row):
            aside.mkdir(parents=True, exist_ok=True)
            shutil.copy(metrics.path, aside)
        metrics.write(rows)
        last = [name for row in rows if int(row["step"]) == step for name, value in row.items() if value]
        validated = any(name.startswith("val/") for name in last)

        def stands(line: dict[str, Any]) -> bool:
            logged = line.get("step", -1)
            return logged < step or (logged == step and (validated or line.get("split") == "train"))

        for name in ("completions.jsonl", "skipped.jsonl"):
            _cut_tail(Path(self.logger.log_dir, name), stands, aside)
        if aside.is_dir():
            rank_zero_info(f"What was logged after the checkpoint of step {step} is now in {aside}.")


def _cut_tail(path: Path, stands: Callable[[dict[str, Any]], bool], aside: Path) -> None:
    """Move a file's JSON lines after the last that stands. It may be gigabytes, so it is read from the end."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb+") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError):
                    if stands(json.loads(data[start:end])):
                        break
                end = start
        if end < path.stat().st_size:
            aside.mkdir(parents=True, exist_ok=True)
            with (aside / path.name).open("wb") as copy:
                file.seek(end)
                shutil.copyfileobj(file, copy)
            file.truncate(end)
