"""The logger that makes the run folder, and writes its ``metrics.csv``."""

import csv
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from mmrl.utils.appending import append_whole
from mmrl.utils.errors import ConfigError, brief
from mmrl.utils.files import atomic_write


class MetricsFile:
    """Lightning's own writer deletes the file of a resumed run, and loses it if the disk fills as a column is added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics: list[dict[str, Any]] = []
        self._columns: list[str] = []

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        """``config.yaml`` has them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int) -> None:
        plain = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        self.metrics.append({**plain, "step": step})

    def save(self) -> None:
        rows, self.metrics = self.metrics, []
        if any(row.keys() - self._columns for row in rows):
            self.write([*self.read(), *rows])
        elif rows:
            append_whole(self.path, self._text(rows))

    def read(self) -> list[dict[str, Any]]:
        """The rows so far, but for one that a killed run left unfinished."""
        text = self.path.read_text("utf-8") if self.path.is_file() else ""
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Replace the file in one step."""
        self._columns = sorted({"step"}.union(*rows))
        header = dict(zip(self._columns, self._columns, strict=True))
        with atomic_write(self.path) as temporary:
            temporary.write_text(self._text([header, *rows]), "utf-8", newline="")

    def _text(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerows(rows)
        return text.getvalue()


class RunLogger(CSVLogger):
    """Takes a new ``version_N`` that no run starting at the same moment can get, or goes on in the given one."""

    _experiment: Any

    @property
    @rank_zero_experiment
    def experiment(self) -> MetricsFile:
        if self._experiment is None:
            try:
                self._make_folder()
            except OSError as error:
                raise ConfigError(
                    f"Cannot make a run folder in {self.root_dir} ({brief(error)}). Change --trainer.default_root_dir."
                ) from error
            self._experiment = MetricsFile(Path(self.log_dir, "metrics.csv"))
        return self._experiment

    def _make_folder(self) -> None:
        Path(self.root_dir).mkdir(parents=True, exist_ok=True)
        while isinstance(self.version, int):  # the folder of a resumed run is given by name
            try:
                return Path(self.log_dir).mkdir()
            except FileExistsError:
                self._version = self.version + 1

    @rank_zero_only
    def finalize(self, status: str) -> None:
        # On a full disk, this error would take the place of the one that stopped the run.
        with suppress(*[OSError] * (status == "failed")):
            super().finalize(status)
