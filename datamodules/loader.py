"""A resumable, distributed data loader, whose order depends on the seed and the epoch alone."""

import atexit
import math
import os
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.util import Finalize
from typing import Any, cast
from weakref import WeakSet

import torch
from jaxtyping import Int
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from mmrl.records.prompt import PromptBatch, with_following
from mmrl.sources import Source
from mmrl.utils.errors import RecordError, require
from mmrl.utils.lifetime import end_with_parent, leave_signals_to_parent
from mmrl.utils.seeds import derive_seed, generator

from .checksum import checksum
from .curriculum import Stages
from .prompts import PromptDataset

# Records, spread over the dataset, that are checksummed as they are read, which covers options such as `columns`.
_CHECKSUM_RECORDS = 64
_WITH_WORKERS: "WeakSet[PromptLoader]" = WeakSet()


class PromptLoader:
    """A rank's batches. Rank r gets the r-th slice of each global batch, so the rank count changes no update.

    Training drops the last, incomplete batch, and resumes from the batch that the trainer has reached. Evaluation gives
    each record to one rank, and every rank the same number of batches, even if some are empty.

    Args:
        dataset: The records, prepared for the model.
        trainer: Knows the rank, the epoch and the seed.
        batch_size: Prompts on each rank.
        training: Whether these are the training records.
        shuffle: Whether they come in a new order each epoch.
        num_workers: Processes that prepare prompts ahead of the step.
        stages: The curriculum, if there is one.
    """

    def __init__(
        self,
        dataset: PromptDataset,
        trainer: Trainer,
        batch_size: int,
        training: bool,
        shuffle: bool,
        num_workers: int,
        stages: Stages | None = None,
    ) -> None:
        self.dataset = dataset
        self.trainer = trainer
        self.batch_size = batch_size
        self.global_size = batch_size * trainer.world_size
        self.training = training
        self.shuffle = shuffle
        self.stages = stages
        self.repeats = stages.curriculum.repeats if stages else 1
        require(
            len(self) > 0,
            f"There are {len(dataset)} training records, too few for one batch of {self.global_size}. "
            "Lower --data.batch_size.",
        )
        self._batches: list[list[int]] = []
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._batches,
            collate_fn=dataset.collate,
            num_workers=num_workers,
            worker_init_fn=_start_worker,
            persistent_workers=num_workers > 0,
            generator=torch.Generator(),  # or starting an epoch would move the global RNG
        )

    def __len__(self) -> int:
        return (math.floor if self.training else math.ceil)(self.repeats * len(self.dataset) / self.global_size)

    def __iter__(self) -> Iterator[PromptBatch]:
        # A generator runs when its first batch is asked for, by which time Lightning has restored its counts.
        order, first, source = self._order(), 0, None
        if self.training:
            first = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
            source = getattr(self.trainer.lightning_module, "source", None)
        offset = self.trainer.global_rank * self.batch_size
        starts = (batch * self.global_size + offset for batch in range(first, len(self)))
        self._batches[:] = [order[start : start + self.batch_size].tolist() for start in starts]
        if self._loader.num_workers and self not in _WITH_WORKERS:
            _WITH_WORKERS.add(self)
            Finalize(None, _close_all, exitpriority=20)  # a child of multiprocessing runs these in place of atexit's
        looks_ahead = isinstance(source, Source) and source.samples_ahead
        yield from with_following(self._loader) if looks_ahead else self._loader

    def _order(self) -> Int[Tensor, "place"]:
        """This epoch's, on all ranks."""
        count, trainer = len(self.dataset), cast(Any, self.trainer)
        order = torch.arange(count).repeat(self.repeats)
        if self.shuffle:
            stream = generator(trainer.lightning_module.seed, "order", trainer.current_epoch)
            order = torch.cat([torch.randperm(count, generator=stream) for _ in range(self.repeats)])
        return self.stages.arrange(order, trainer.lightning_module.seed) if self.stages else order

    def close(self) -> None:
        """Shut down the workers. Iterating again starts new ones."""
        # Left to the garbage collector, idle workers and their decoders live on, and then take 5 s each to end.
        # DataLoader has no public way to end persistent workers.
        workers: Any = self._loader._iterator
        self._loader._iterator = None
        if workers is not None:
            workers._shutdown_workers()
            for worker in workers._workers:  # torch ends a stuck one with SIGTERM, which these outlast
                worker.kill()

    def state_dict(self) -> dict[str, Any]:
        """What must stay the same for a run to resume. The keys are stored in checkpoints."""
        probes = range(0, len(self.dataset), max(1, len(self.dataset) // _CHECKSUM_RECORDS))
        return {
            "the number of records": len(self.dataset),
            "the prompts in a batch, over all ranks": self.global_size,
            "shuffle": self.shuffle,
            "the checksum of the records": derive_seed(*map(self._describe, probes)),
            "the checksum of every record": self._checksum,
            "the curriculum": self.stages and self.stages.describe(),
        }

    @cached_property
    def _checksum(self) -> str | None:
        return checksum(self.dataset.samples)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now, state = self.state_dict(), {"the curriculum": None} | state
        changed = [name for name in now if state.get(name, now[name]) != now[name]]  # older checkpoints lack a key
        changes = [f"{name} was {state[name]} and is {now[name]}" for name in changed]
        require(
            not changes,
            f"The run cannot go on where it stopped, because its data have changed: {'; '.join(changes)}. Put them "
            "back; on another number of ranks, set --data.batch_size to keep the global batch. To train these weights "
            "on other data, `mmrl export` them and start a new run from that folder.",
        )

    def _describe(self, index: int) -> str:
        try:
            sample = self.dataset.samples[index]
        except RecordError:
            return ""
        return f"{sample.id} {sample.question} {sample.answer}"


@atexit.register
def _close_all() -> None:
    """On exit, Python sends SIGTERM to the workers that are left and waits for them, which would be for ever."""
    for loader in list(_WITH_WORKERS):
        loader.close()


os.register_at_fork(after_in_child=_WITH_WORKERS.clear)


def _start_worker(number: int) -> None:
    leave_signals_to_parent()
    end_with_parent(os.getppid())  # torch's own watchdog leaves a worker that is busy, or has a batch to hand over
