"""The LightningModules. Each paper is a subclass of ``GRPO``, ``Distill`` or ``DPO`` that sets its options."""

from mmrl.modules.dapo import DAPO
from mmrl.modules.distill import Distill
from mmrl.modules.dpo import DPO
from mmrl.modules.grpo import GRPO
from mmrl.modules.ma_rlhf import MARLHF
from mmrl.modules.opsd import OPSD
from mmrl.modules.papo import PAPO
from mmrl.modules.pepo import PEPO
from mmrl.modules.perceval import Perceval
from mmrl.modules.pgpo import PGPO
from mmrl.modules.ppo import PPO
from mmrl.modules.sao import SAO
from mmrl.modules.sft import SFT
from mmrl.modules.steppo import StepPO
from mmrl.modules.tgdpo import TGDPO
from mmrl.modules.tgrpo import TGRPO
from mmrl.modules.treg import TREG
from mmrl.modules.video_ktr import VideoKTR
from mmrl.modules.vision_opd import VisionOPD
from mmrl.modules.vppo import VPPO

__all__ = [
    "DAPO",
    "DPO",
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
    "Perceval",
    "StepPO",
    "VideoKTR",
    "VisionOPD",
]
