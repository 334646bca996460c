"""Compiles a block of the language model for decoding. All blocks, and all sizes, share the one compilation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def any_size() -> Iterator[None]:
    """What is compiled within this takes no two sizes to be equal because they are so now, and floats as constants."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    with dynamo.patch(specialize_float=True), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return block.forward(*args, **kwargs)  # past FSDP's hooks, which have nothing to do on a gathered block


@cache
def compiled_forward() -> Callable[..., Tensor]:
    """Takes a block, and then its arguments."""
    return torch.compile(_forward, fullgraph=True, dynamic=True)
