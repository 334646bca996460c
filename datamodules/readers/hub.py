"""Datasets that the ``datasets`` library loads: from the Hub, from a folder laid out like it, or saved to disk."""

from pathlib import Path
from typing import Any

from mmrl.utils.errors import ConfigError, brief, require
from mmrl.utils.internal_errors import needed, raise_if_internal

from .arrow import first_row


def is_saved_dataset(folder: Path) -> bool:
    """Whether ``save_to_disk`` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def load_dataset(name: str, subset: str, split: str) -> "DatasetRecords":
    """One split of a dataset."""
    with needed("datasets", f"Loading {name!r}, which is not a data file,"):
        import datasets  # slow to import, and plain files do without it

    reference = name + (subset and f":{subset}") + (split and f"@{split}")
    saved = is_saved_dataset(Path(name))
    require(not (saved and subset), f"{name} is a saved dataset, which has no subsets. Leave :{subset} out.")
    try:
        if saved:
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(name, subset or None, split=split or None)
    except Exception as error:  # the Hub client has errors of many kinds, with no common base
        raise_if_internal(f"Loading the dataset {reference!r}", error)
        raise ConfigError(
            f"Cannot load the dataset {reference!r} ({brief(error)}). Give a data file, a folder of them, or a "
            "Hugging Face dataset as name@split, such as hiyouga/geometry3k@train."
        ) from error
    if isinstance(loaded, dict):
        require(
            split in loaded if split else len(loaded) == 1,
            f"{name!r} has the splits {', '.join(loaded)}. Choose one: {reference.removesuffix('@' + split)}@SPLIT.",
        )
        loaded = loaded[split or next(iter(loaded))]
    elif saved:
        require(split in ("", str(loaded.split or "train")), f"{name} holds one split. Leave @{split} out.")
    return DatasetRecords(loaded, reference)


class DatasetRecords:
    """The rows of a ``datasets.Dataset``, with their media left undecoded unless it has a transform."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.name = name
        self.transformed = dataset.format["type"] == "custom"
        self.table = dataset if self.transformed else dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self.table)

    def origin(self, index: int) -> str:
        return f"{self.name}, record {index + 1}"

    def __getitem__(self, index: int) -> Any:
        return self.table[index] if self.transformed else first_row(self.table[index])
