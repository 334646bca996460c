"""Video-R1, whose images and videos share one field."""

from .fields import Fields


def video_r1(fields: Fields) -> None:
    """Its reasoning data have the reasoning in ``process``, which its SFT script puts on a line above ``solution``."""
    process, solution = fields.get("process"), fields.get("solution")
    if isinstance(process, str) and isinstance(solution, str) and (fields.has("problem_type") or "<think>" in process):
        fields.provide("response", "process", f"{process}\n{solution}")
