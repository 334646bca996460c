"""Runs mmrl commands in long-lived processes. A command's folder appears once it is whole, and it is not repeated."""

import gc
import json
import multiprocessing
import shutil
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path


@dataclass
class Job:
    """``mmrl COMMAND --config CONFIG WORDS``, whose output goes to the folder."""

    folder: Path
    command: str
    config: dict
    words: Sequence[str] = ()


def _start_worker() -> None:
    for package in ("mmrl.cli.trainer", "mmrl.modules", "mmrl.callbacks"):
        import_module(package)
    gc.freeze()  # or each collection would walk all that torch and transformers have imported


def _carry_out(job: Job, device: str) -> Path:
    from mmrl.cli import main

    work = Path("partial", job.folder)
    if job.command != "audit":  # which resumes
        shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True, exist_ok=True)
    (work / "given.yaml").write_text(json.dumps(job.config))
    place = ["--out", work / "audit"] if job.command == "audit" else ["--trainer.default_root_dir", work]
    words = ["--config", work / "given.yaml", *place, "--trainer.accelerator", device, *job.words]
    with (work / "log.txt").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            main([job.command, *map(str, words)])
        except SystemExit as stop:
            raise RuntimeError(f"{job.folder} failed: see {work / 'log.txt'}.") from stop
    gc.collect()  # the trainer and its model refer to each other
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    made = work / "audit" if job.command == "audit" else work / job.config.get("run_name", "") / "version_0"
    made.rename(job.folder)
    shutil.rmtree(work)
    return job.folder


class Workers:
    """Jobs start in the order given. Those that the deadline cuts off start again the next time."""

    def __init__(self, count: int, device: str, seconds: float | None) -> None:
        self.start, self.device, self.seconds = time.monotonic(), device, seconds
        self.pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)

    def run(self, jobs: Iterable[Job]) -> None:
        """Raises TimeoutError at the deadline."""
        futures = [self.pool.submit(_carry_out, job, self.device) for job in jobs if not job.folder.exists()]
        for future in as_completed(futures, self.seconds and self.start + self.seconds - time.monotonic()):
            print(f"{time.monotonic() - self.start:5.0f} s  {future.result()}", flush=True)

    def close(self) -> None:
        for worker in multiprocessing.active_children():
            worker.kill()  # a run would hold SIGTERM back until its step ends
        self.pool.shutdown()
