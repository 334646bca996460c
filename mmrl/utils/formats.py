"""The version that everything in a run folder carries."""

from mmrl.utils.errors import require

FORMAT_VERSION = 1
# From 2, a checkpoint holds all of the method's options, and with LoRA it lacks the frozen weights.
CHECKPOINT_VERSION = 2


def check_format(version: int, what: str, newest: int = FORMAT_VERSION) -> None:
    """Reject a file from a later release, which this one might misread."""
    require(
        version <= newest, f"{what} has format version {version}, but this mmrl reads up to {newest}. Upgrade mmrl."
    )
