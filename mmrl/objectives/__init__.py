"""The loss: a surrogate for each token, further terms, and the way that tokens are averaged."""

from mmrl.objectives.aggregation import Aggregation, BalancedMean, ConstantMean, SequenceMean, TokenMean, TurnMean
from mmrl.objectives.aspo import ASPO
from mmrl.objectives.cispo import CISPO, MinPRO, SAOLoss
from mmrl.objectives.correction import Correction, IcePop, MaskedCorrection, TruncatedCorrection
from mmrl.objectives.cppo import CPPO
from mmrl.objectives.divergence import DivergenceWeighted
from mmrl.objectives.gspo import DHPO, GSPO, SpanRatio, TurnRatio
from mmrl.objectives.kpo import KPO
from mmrl.objectives.perception import PerceptionLoss, SampledNLL
from mmrl.objectives.router import RouterLoss
from mmrl.objectives.sapo import SearchSAPO, SoftSAPO
from mmrl.objectives.sent import SENTLoss
from mmrl.objectives.surrogate import ClippedObjective, DrGRPO, Objective
from mmrl.objectives.terms import LossTerm, ReferenceKL
from mmrl.objectives.troll import TROLL
from mmrl.objectives.two_span import TwoSpanObjective
from mmrl.objectives.wapo import WAPO

__all__ = [
    "ASPO",
    "CISPO",
    "CPPO",
    "DHPO",
    "GSPO",
    "KPO",
    "TROLL",
    "WAPO",
    "Aggregation",
    "BalancedMean",
    "ClippedObjective",
    "ConstantMean",
    "Correction",
    "DivergenceWeighted",
    "DrGRPO",
    "IcePop",
    "LossTerm",
    "MaskedCorrection",
    "MinPRO",
    "Objective",
    "PerceptionLoss",
    "ReferenceKL",
    "RouterLoss",
    "SAOLoss",
    "SENTLoss",
    "SampledNLL",
    "SearchSAPO",
    "SequenceMean",
    "SoftSAPO",
    "SpanRatio",
    "TokenMean",
    "TruncatedCorrection",
    "TurnMean",
    "TurnRatio",
    "TwoSpanObjective",
]
