"""The short names of samplers. They are classes, so that ``--model.sampler vllm`` takes options as any class does."""

from typing import Literal

from mmrl.samplers.base import Sampler
from mmrl.samplers.native import NativeSampler
from mmrl.samplers.vllm.shared import VLLMSampler
from mmrl.utils.errors import require

ShortName = Literal["native", "vllm"]


class native(NativeSampler):
    """Short for ``NativeSampler``."""


class vllm(VLLMSampler):
    """Short for ``VLLMSampler``."""


def as_sampler(sampler: Sampler | ShortName | None) -> Sampler:
    """The sampler itself, or the one that a name stands for, with its defaults."""
    if sampler is None or isinstance(sampler, Sampler):
        return sampler or NativeSampler()
    require(sampler in ("native", "vllm"), f"sampler must be 'native', 'vllm' or a Sampler, got {sampler!r}.")
    return native() if sampler == "native" else vllm()
