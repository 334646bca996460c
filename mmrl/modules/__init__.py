"""The LightningModules. Each paper is a subclass of ``GRPO`` that sets its options."""

from mmrl.modules.dapo import DAPO
from mmrl.modules.grpo import GRPO
from mmrl.modules.papo import PAPO
from mmrl.modules.pepo import PEPO
from mmrl.modules.perceval import Perceval
from mmrl.modules.pgpo import PGPO
from mmrl.modules.sft import SFT
from mmrl.modules.tgrpo import TGRPO
from mmrl.modules.video_ktr import VideoKTR
from mmrl.modules.vppo import VPPO

__all__ = ["DAPO", "GRPO", "PAPO", "PEPO", "PGPO", "SFT", "TGRPO", "VPPO", "Perceval", "VideoKTR"]
