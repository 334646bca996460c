"""Serialises what ranks exchange. Tensors travel as their raw bytes, and only what is around them is pickled."""

import io
import pickle
from typing import Any

import torch
from jaxtyping import UInt8
from torch import Tensor

Message = UInt8[Tensor, "byte"]

_COUNT_BYTES = 8


def encode(value: Any) -> Message:
    """The size of the pickle, the pickle, and then the tensors. Those of equal content are there once."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    parts = [file.tell().to_bytes(_COUNT_BYTES, "little"), file.getvalue(), *pickler.starts]
    return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)


def decode(message: Message) -> Any:
    """The value, whose tensors share no memory."""
    end = _COUNT_BYTES + int.from_bytes(message[:_COUNT_BYTES].numpy().tobytes(), "little")
    return _Unpickler(io.BytesIO(message[_COUNT_BYTES:end].numpy().data), message[end:]).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.starts: dict[bytes, int] = {}
        self.size = 0

    def persistent_id(self, value: Any) -> tuple[int, torch.dtype, tuple[int, ...]] | None:
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
            return None
        raw = _bytes_of(value.detach().clone(memory_format=torch.contiguous_format)).numpy().tobytes()
        if raw not in self.starts:
            self.starts[raw] = self.size
            self.size += len(raw)
        return self.starts[raw], value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Message) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_load(self, place: tuple[int, torch.dtype, tuple[int, ...]]) -> Tensor:
        start, dtype, shape = place
        values = torch.empty(shape, dtype=dtype, device="cpu")
        _bytes_of(values).copy_(self.tensors[start : start + values.nbytes])
        return values


def _bytes_of(values: Tensor) -> Message:
    return values.as_strided([values.numel()], [1]).view(torch.uint8)
