"""Credit rules: from one advantage per completion to one per token.

Start with the four for vision: ``pepo.py``, ``video_ktr.py``, ``vppo.py`` and ``pgpo.py``. ``base.py`` has the API.
"""

from mmrl.credit.a3po import A3POCredit
from mmrl.credit.aem import AEMCredit
from mmrl.credit.anchors import AnchorCredit
from mmrl.credit.base import TokenCredit
from mmrl.credit.cort import CoRTCredit
from mmrl.credit.delta import DelTACredit
from mmrl.credit.egspo import EGSPOCredit
from mmrl.credit.em_rl import EMRLCredit
from mmrl.credit.erpo import ERPOCredit
from mmrl.credit.flow_tracer import FlowTracerCredit
from mmrl.credit.fspo import FSPOCredit
from mmrl.credit.gigpo import GiGPOCredit
from mmrl.credit.gtpo import GRPOSCredit, GTPOCredit
from mmrl.credit.hicra import HICRACredit
from mmrl.credit.monte_carlo import MonteCarloCredit
from mmrl.credit.pepo import PEPOCredit
from mmrl.credit.perceval import PercevalCredit
from mmrl.credit.pgpo import PGPOCredit
from mmrl.credit.phase import PhaseCredit
from mmrl.credit.prefix_tree import TEMPOCredit, TSPMOCredit
from mmrl.credit.r3_ranking import R3RankingCredit
from mmrl.credit.red import REDCredit
from mmrl.credit.rl_zvp import RLZVPCredit
from mmrl.credit.rtt import RTTCredit
from mmrl.credit.s_grpo import SGRPOCredit
from mmrl.credit.shaping import PerplexityCredit, PositionCredit
from mmrl.credit.thr import THRCredit
from mmrl.credit.tool_use import ToolUseCredit
from mmrl.credit.truncated import DropTruncatedCredit
from mmrl.credit.two_span import TwoSpanCredit
from mmrl.credit.verl import VERLCredit
from mmrl.credit.video_ktr import VideoKTRCredit
from mmrl.credit.vppo import VPPOCredit

__all__ = [
    "A3POCredit",
    "AEMCredit",
    "AnchorCredit",
    "CoRTCredit",
    "DelTACredit",
    "DropTruncatedCredit",
    "EGSPOCredit",
    "EMRLCredit",
    "ERPOCredit",
    "FSPOCredit",
    "FlowTracerCredit",
    "GRPOSCredit",
    "GTPOCredit",
    "GiGPOCredit",
    "HICRACredit",
    "MonteCarloCredit",
    "PEPOCredit",
    "PGPOCredit",
    "PercevalCredit",
    "PerplexityCredit",
    "PhaseCredit",
    "PositionCredit",
    "R3RankingCredit",
    "REDCredit",
    "RLZVPCredit",
    "RTTCredit",
    "SGRPOCredit",
    "TEMPOCredit",
    "THRCredit",
    "TSPMOCredit",
    "TokenCredit",
    "ToolUseCredit",
    "TwoSpanCredit",
    "VERLCredit",
    "VPPOCredit",
    "VideoKTRCredit",
]
