"""Reinforcement learning for vision-language models, with per-token credit."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmrl.utils.moved import MovedModules

if TYPE_CHECKING:
    from mmrl.modules import (
        DAPO,
        DPO,
        GRPO,
        MARLHF,
        OPSD,
        PAPO,
        PEPO,
        PGPO,
        PPO,
        SAO,
        SFT,
        TGDPO,
        TGRPO,
        TREG,
        VPPO,
        Distill,
        Perceval,
        StepPO,
        VideoKTR,
        VisionOPD,
    )
    from mmrl.policy.lora import LoRA
    from mmrl.policy.speedups.kernels import Speedups
    from mmrl.records.rollouts import Rollouts
    from mmrl.records.sample import Sample
    from mmrl.scaling.strategy import FSDP
    from mmrl.teachers import Teacher
    from mmrl.training.hooks import TokenCallback
    from mmrl.utils.errors import MMRLError

__all__ = [
    "DAPO",
    "DPO",
    "FSDP",
    "GRPO",
    "MARLHF",
    "OPSD",
    "PAPO",
    "PEPO",
    "PGPO",
    "PPO",
    "SAO",
    "SFT",
    "TGDPO",
    "TGRPO",
    "TREG",
    "VPPO",
    "Distill",
    "LoRA",
    "MMRLError",
    "Perceval",
    "Rollouts",
    "Sample",
    "Speedups",
    "StepPO",
    "Teacher",
    "TokenCallback",
    "VideoKTR",
    "VisionOPD",
]

_HOMES = {
    "FSDP": "mmrl.scaling.strategy",
    "LoRA": "mmrl.policy.lora",
    "MMRLError": "mmrl.utils.errors",
    "Rollouts": "mmrl.records.rollouts",
    "Sample": "mmrl.records.sample",
    "Speedups": "mmrl.policy.speedups.kernels",
    "Teacher": "mmrl.teachers",
    "TokenCallback": "mmrl.training.hooks",
}

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    # Importing torch and Lightning takes seconds, which `mmrl --help` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'mmrl' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "mmrl.modules")), name)
