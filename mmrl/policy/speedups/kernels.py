"""Decides which GPU fast paths a run takes: those that are switched on and agree with the plain path."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch.utilities import rank_zero_info

from mmrl.utils.devices import is_simulated
from mmrl.utils.errors import brief


@dataclass(frozen=True)
class Speedups:
    """Off switches. The first three need a GPU, and are compared with the plain path before their first use.

    Args:
        varlen_attention: One variable-length attention call for a packed row, or for all vision encoder windows.
        compile: Compile the decoder layer for native sampling, with torch.compile.
        cuda_graphs: Replay a step of native sampling as a CUDA graph.
        decode_linear: While sampling natively, cast weights to bf16 once, or use CPU kernels that suit few rows.
        recompute_activations: Recompute cheap activations in the backward pass, which saves about half of their memory.
        no_cudnn_attention: Keep SDPA from choosing cuDNN, which builds a plan for each new sequence length.
    """

    varlen_attention: bool = True
    compile: bool = True
    cuda_graphs: bool = True
    decode_linear: bool = True
    recompute_activations: bool = True
    no_cudnn_attention: bool = True


def set_cudnn_attention(enabled: bool) -> bool:
    """Returns the setting that it replaces, which holds for the whole process."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(enabled)
    return before


class Kernels:
    """Caches each speed-up's check, and what has been logged."""

    def __init__(self, speedups: Speedups) -> None:
        self.speedups = speedups
        self._verdicts: dict[tuple[str, torch.dtype], bool] = {}
        self._logged: set[str] = set()

    def allow(self, name: str, dtype: torch.dtype, error: Callable[[], float], tolerance: float) -> bool:
        """Whether to use a field of ``Speedups``. The first time, ``error`` measures its gap to the plain path."""
        if not getattr(self.speedups, name):
            return False
        if (name, dtype) not in self._verdicts:
            problem = None if is_simulated() else _problem(error, tolerance)
            self._verdicts[name, dtype] = problem is None
            if problem:
                warnings.warn(
                    f"The speed-up {name} {problem}. The run goes on without it, more slowly. "
                    f"--model.speedups.{name} false skips this check.",
                    stacklevel=1,
                )
        return self._verdicts[name, dtype]

    def log_once(self, line: str) -> None:
        """Log a line on rank 0, once."""
        if line not in self._logged and not is_simulated():
            self._logged.add(line)
            rank_zero_info(line)


def _problem(error: Callable[[], float], tolerance: float) -> str | None:
    try:
        found = error()
    except Exception as cause:  # a GPU or a compiler can fail in any number of ways
        return f"failed on a small input ({brief(cause)})"
    return None if found <= tolerance else f"differs from the plain path by {found:.2g}, where {tolerance} is allowed"
