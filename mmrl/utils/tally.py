"""Adds up metrics over micro-batches, batches and ranks."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor


class Tally:
    """Means and totals by name. Sums and counts are kept apart, so batches of any size combine exactly."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, float] = defaultdict(float)

    def mean(self, name: str, values: Float[Tensor, "*shape"] | float) -> None:
        """Add values to a mean. NaN is left out."""
        values = torch.as_tensor(values, dtype=torch.float32).detach()
        self.sums[name] += values.nansum().item()
        self.counts[name] += (~values.isnan()).sum().item()

    def total(self, name: str, value: float) -> None:
        """Add to a total."""
        self.sums[name] += value

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> "Tally":
        """The tallies of several ranks as one. A time is that of the slowest."""
        whole = cls()
        for tally in tallies:
            for name, value in tally.sums.items():
                whole.sums[name] = (
                    max(whole.sums[name], value) if name.startswith("time/") else whole.sums[name] + value
                )
            for name, count in tally.counts.items():
                whole.counts[name] += count
        return whole

    def results(self) -> dict[str, float]:
        """Every total, and every mean that has any value in it."""
        return {name: total / self.counts.get(name, 1) for name, total in self.sums.items() if self.counts.get(name, 1)}

    @contextmanager
    def timing(self, phase: str, device: torch.device) -> Iterator[None]:
        """Add the seconds that a block takes, on the device too, to ``time/<phase>``."""
        start = time.perf_counter()
        yield
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        self.total(f"time/{phase}", time.perf_counter() - start)
