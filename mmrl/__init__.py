"""Reinforcement learning for vision-language models, with per-token credit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmrl.errors import MMRLError
    from mmrl.hooks import TokenCallback
    from mmrl.modules import DAPO, GRPO, PAPO, PEPO, PGPO, TGRPO, VPPO, Perceval, VideoKTR
    from mmrl.policy.lora import LoRA
    from mmrl.policy.speedups.kernels import Speedups
    from mmrl.rollouts import Rollouts
    from mmrl.sample import Sample
    from mmrl.scaling.strategy import FSDP

__all__ = [
    "DAPO",
    "FSDP",
    "GRPO",
    "PAPO",
    "PEPO",
    "PGPO",
    "TGRPO",
    "VPPO",
    "LoRA",
    "MMRLError",
    "Perceval",
    "Rollouts",
    "Sample",
    "Speedups",
    "TokenCallback",
    "VideoKTR",
]

_HOMES = {
    "FSDP": "mmrl.scaling.strategy",
    "LoRA": "mmrl.policy.lora",
    "MMRLError": "mmrl.errors",
    "Rollouts": "mmrl.rollouts",
    "Sample": "mmrl.sample",
    "Speedups": "mmrl.policy.speedups.kernels",
    "TokenCallback": "mmrl.hooks",
}


def __getattr__(name: str) -> Any:
    # Importing torch and Lightning takes seconds, which `mmrl --help` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'mmrl' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "mmrl.modules")), name)
