"""What frame choice and resizing share in their use of qwen-vl-utils."""

from collections.abc import Mapping
from typing import Any

from mmrl.utils.errors import RecordError
from mmrl.utils.internal_errors import needed


def vision_process() -> Any:
    """qwen-vl-utils' module of that name."""
    with needed("qwen-vl-utils", "--data.qwen_vl_utils"):
        import qwen_vl_utils.vision_process
    return qwen_vl_utils.vision_process


def check_size_keys(options: Mapping[str, Any]) -> None:
    """Reject the combinations of a record's keys of which qwen-vl-utils would ignore a part."""
    exact = [key for key in ("resized_height", "resized_width") if key in options]
    limits = [key for key in ("min_pixels", "max_pixels", "total_pixels") if key in options]
    if len(exact) == 1:
        raise RecordError(f"{exact[0]} is given alone. Give both resized_height and resized_width.")
    if exact and limits:
        raise RecordError(f"{limits[0]} has no effect beside resized_height and resized_width. Take it out.")
