"""Compiles a decoder layer for decoding. All layers and batch sizes share one compilation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def any_size() -> Iterator[None]:
    """Compile without assuming that equal sizes stay equal, and with floats as constants."""
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    with dynamo.patch(specialize_float=True), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return layer.forward(*args, **kwargs)  # skips FSDP's hooks, which a gathered layer does not need


@cache
def compiled_forward() -> Callable[..., Tensor]:
    """Takes a decoder layer, and then its arguments."""
    # The one softmax here is over a few values, and the online kind only brings a warning.
    return torch.compile(_forward, fullgraph=True, dynamic=True, options={"online_softmax": False})
