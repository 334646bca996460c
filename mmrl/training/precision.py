"""What each of Lightning's precisions means here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

WEIGHT_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.float32, "bf16-true": torch.bfloat16}

# Adam moves a weight by about the rate. In bf16, one of 0.02 keeps no change smaller than this.
_SMALLEST_BF16_STEP = 2**-14


@contextmanager
def float32_by_default() -> Iterator[None]:
    """bf16-true makes bf16 torch's default, which would round every ratio of counts, and rewards' own tensors."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def warn_of_lost_updates(precision: str, learning_rate: float) -> None:
    """For a run that trains the model's own weights."""
    if precision == "bf16-true" and 0 < learning_rate < _SMALLEST_BF16_STEP:
        warnings.warn(
            f"With bf16-true, most of an update at a learning rate of {learning_rate} is lost to rounding, unless the "
            "optimiser makes up for that. Use --trainer.precision bf16-mixed, or --model.lora.",
            stacklevel=1,
        )
