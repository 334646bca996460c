"""A record's own media, at full size."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import cache
from threading import Lock
from typing import Self

import numpy as np
import torch
from PIL.Image import Image

from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.utils.errors import RecordError


@cache
def workers() -> ThreadPoolExecutor:
    """For decoding and resizing. Each of these threads keeps a video decoder."""
    return ThreadPoolExecutor(8, "mmrl-media", _single_threaded)


def _single_threaded() -> None:
    """With more OpenMP threads than cores, every small operation of the model waits for one to wake."""
    torch.get_num_threads()  # a thread's first call would undo the next
    torch.set_num_threads(1)  # threads that have run torch before keep their own number


class Media:
    """What an episode's tools may read. Each image is decoded once for a whole group.

    Attributes:
        sample: The record.
        cell: The side of the smallest image that the model takes, in pixels.
        crops: The episode's crops so far, each with its corner in the image that it was first cut from.
    """

    def __init__(self, prompt: Prompt, cell: int = 1) -> None:
        self.sample = prompt.sample
        self.cell = cell
        self.crops: list[tuple[Image, tuple[float, float]]] = []
        self._prompt = prompt
        self._images: dict[int, Image] = {}
        self._lock = Lock()

    def _for_episode(self) -> Self:
        other = copy(self)
        other.crops = []
        return other

    def image(self, index: int = 0) -> Image:
        """One of the record's images, upright. Other episodes have the same object, so copy it to change it."""
        with self._lock:
            if index not in self._images:
                readers, source = self._prompt.readers, self.sample.images[index]
                self._images[index] = readers.shown(readers.image(source) if readers.image else source)
                self._images[index].load()
            return self._images[index]

    def resized_size(self, index: int = 0) -> tuple[int, int] | None:
        """Its width and height as the model saw it. None if it was split into tiles."""
        frames, _, height, width = [each for each in self._prompt.media if not each.times][index].pixels.shape
        return (width, height) if frames == 1 else None

    def clip(self, start: float, end: float, num_frames: int, max_pixels: int | None = None) -> Clip | None:
        """Frames of the record's first video, spread evenly between two times, or None if it has none there."""
        source, reader = self.sample.videos[0], self._prompt.readers.clip
        if not isinstance(source, Clip):
            try:
                return workers().submit(reader.between, source, start, end, num_frames, max_pixels).result()
            except RecordError:  # the prompt was made from the same file, so it can be read
                return None
        within = [index for index, time in enumerate(source.times) if start <= time <= end]
        if not within:
            return None
        chosen = np.unique(np.linspace(within[0], within[-1], num_frames).round().astype(int))
        frames, times = source.frames[chosen], [source.times[index] for index in chosen]
        return replace(source, frames=frames, times=times, max_pixels=max_pixels or source.max_pixels, metadata=None)
