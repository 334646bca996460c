"""Ways to learn from a teacher. Each is a credit rule or a loss term, so any method can take it beside its reward.

Start with ``opd.py`` and ``divergence.py``.
"""

from mmrl.distillation.adrs import ADRSCredit
from mmrl.distillation.agent_opsd import AgentOPSDCredit
from mmrl.distillation.aligndistil import AlignDistil
from mmrl.distillation.aopd import AOPD
from mmrl.distillation.base import Distillation
from mmrl.distillation.delta_opd import DeltaOPD
from mmrl.distillation.divergence import TeacherDivergence
from mmrl.distillation.iw_opd import IWOPD
from mmrl.distillation.mopd import MOPD
from mmrl.distillation.opd import OPDCredit, OPDLoss, TeacherKL
from mmrl.distillation.opid import OPIDCredit
from mmrl.distillation.rlcsd import RLCSDCredit
from mmrl.distillation.scope import SCOPE
from mmrl.distillation.sdar import PCSDLoss, SDARLoss

__all__ = [
    "AOPD",
    "IWOPD",
    "MOPD",
    "SCOPE",
    "ADRSCredit",
    "AgentOPSDCredit",
    "AlignDistil",
    "DeltaOPD",
    "Distillation",
    "OPDCredit",
    "OPDLoss",
    "OPIDCredit",
    "PCSDLoss",
    "RLCSDCredit",
    "SDARLoss",
    "TeacherDivergence",
    "TeacherKL",
]
