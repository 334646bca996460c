"""Reads torch's distributed checkpoint format without running code from it.

torch unpickles ``.metadata``, and every item that is not a tensor, with no limit on what they may call.
"""

import math
import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

_PLAIN_DATA = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePath  # where it was saved, which nothing reads
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f".metadata would call {module}.{name}, so it was not run")
        return super().find_class(module, name)


class ShardReader(FileSystemReader):
    """Reads a folder of tensors, and raises for one that holds anything else.

    Attributes:
        tensors: The size and dtype of each, by name.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._metadata: Metadata = _MetadataUnpickler(file).load()
        self.tensors: dict[str, Any] = self._metadata.state_dict_metadata
        for name, entry in self.tensors.items():
            if type(entry) is not TensorStorageMetadata:
                raise ValueError(f"{name} is not a tensor, so it was not read")
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(entry.size):
                raise ValueError(f"a part of {name} is missing")
        for place in self._metadata.storage_data.values():
            if Path(place.relative_path).name != place.relative_path:
                raise ValueError(f"{place.relative_path} is outside the folder")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata
