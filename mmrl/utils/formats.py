"""The version that everything in a run folder carries."""

from mmrl.utils.errors import require

FORMAT_VERSION = 1


def check_format(version: int, what: str) -> None:
    """Reject a file from a later release, which this one might misread."""
    require(
        version <= FORMAT_VERSION,
        f"{what} has format version {version}, but this mmrl reads up to {FORMAT_VERSION}. Upgrade mmrl.",
    )
