"""Looks through the training records at start-up."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError

if TYPE_CHECKING:
    from mmrl.modules import GRPO

# Records, spread over the dataset, among which the wanted kind must turn up.
_MOST_PROBES = 20_000


def may_train_on(module: "GRPO", wanted: Callable[[Sample], object]) -> bool:
    """False if the training records can be read, and none is of the wanted kind."""
    samples = getattr(getattr(module.trainer, "datamodule", None), "samples", {}).get("train") or ()
    readable = False
    # At random, since a mixture's datasets take turns, and an even stride could miss one altogether.
    for index in random.Random(0).sample(range(len(samples)), min(len(samples), _MOST_PROBES)):
        with suppress(RecordError):
            if wanted(samples[index]):
                return True
            readable = True
    return not readable  # then the records' own errors say more
