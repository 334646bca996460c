"""What makes no sense is rejected with its reason, before any weights load."""

import inspect
import math
import warnings

import pytest

from mmrl import GRPO, PEPO, VPPO, objectives
from mmrl.advantages import GroupAdvantage
from mmrl.credit import DropTruncatedCredit, EMRLCredit, R3RankingCredit, TwoSpanCredit
from mmrl.objectives import (
    CPPO,
    GSPO,
    TROLL,
    WAPO,
    BalancedMean,
    DivergenceWeighted,
    IcePop,
    LossTerm,
    ReferenceKL,
    SampledNLL,
    SAOLoss,
    SearchSAPO,
    SENTLoss,
    TokenMean,
    TruncatedCorrection,
)
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module


class Nameless(LossTerm):
    def __call__(self, logp, rollouts):
        return logp


class NamedLoss(Nameless):
    name, coef = "loss", 1.0


REFUSED = [
    (GRPO, {"objective": CPPO(), "correction": IcePop()}, "CPPO takes its ratio against the sampler already"),
    (GRPO, {"objective": WAPO(), "correction": TruncatedCorrection()}, "would correct the sampler's gap twice"),
    (
        GRPO,
        {"objective": DivergenceWeighted(SAOLoss()), "correction": IcePop(), "passes": 2},
        "correct the sampler's gap twice",
    ),
    (GRPO, {"objective": DivergenceWeighted()}, "no token has moved.*--model.passes"),
    (GRPO, {"objective": TROLL()}, "nothing is projected.*--model.passes"),
    (GRPO, {"objective": DivergenceWeighted(TROLL(), anchor="reference")}, "nothing is projected"),
    (GRPO, {"objective": SearchSAPO(), "aggregation": TokenMean()}, "Take --model.aggregation out"),
    (GRPO, {"credit": EMRLCredit(), "aggregation": BalancedMean()}, "sorts completions by their rewards"),
    (GRPO, {"credit": EMRLCredit(), "objective": SearchSAPO()}, "sorts completions by their rewards"),
    (GRPO, {"loss_terms": [ReferenceKL(estimator="k1")]}, "k1 has an expected gradient of 0"),
    (PEPO, {"loss_terms": [ReferenceKL(estimator="k2")]}, "in the loss twice.*--model.kl_coef 0"),
    (PEPO, {"loss_terms": [SENTLoss()]}, "SENTLoss spares uncertain tokens"),
    (VPPO, {"loss_terms": [SampledNLL()]}, "SampledNLL is named 'nll', as another part of the loss is"),
    (GRPO, {"loss_terms": [NamedLoss()]}, "NamedLoss is named 'loss'"),
    (GRPO, {"loss_terms": [Nameless()]}, "must set `name` and `coef`"),
    (GRPO, {"credit": TwoSpanCredit()}, "scores the reasoning by format .* but the run has checksum"),
    (GRPO, {"credit": TwoSpanCredit(["checksum"])}, "List a reward for each"),
    (PEPO, {"credit": TwoSpanCredit()}, "PEPOCredit before it would have no effect"),
    (GRPO, {"credit": DropTruncatedCredit(), "min_new_tokens": 6}, "every completion is truncated"),
    (GRPO, {"credit": [R3RankingCredit(), DropTruncatedCredit()]}, "Use one of the two"),
]


@pytest.mark.parametrize(("cls", "options", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_a_combination_is_rejected(tiny, cls, options, message):
    module = make_module(cls, tiny(), **options)
    with pytest.raises(ConfigError, match=message):
        fit(module)
    assert not hasattr(module, "policy")


@pytest.mark.parametrize(
    ("objective", "passes", "warned"),
    [(GSPO(), 1, True), (GSPO(), 2, False), (CPPO(anchor="old"), 1, True), (CPPO(), 1, False)],
)
def test_a_clip_that_cannot_fire_brings_a_warning(objective, passes, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        objective.check(GRPO("unused", objective=objective, passes=passes))
    assert any("every ratio is 1" in str(each.message) for each in caught) == warned


PARTS = [cls for name in objectives.__all__ if not inspect.isabstract(cls := getattr(objectives, name))]


@pytest.mark.parametrize("cls", [cls for cls in (*PARTS, GroupAdvantage) if cls.__init__ is not object.__init__])
def test_every_option_rejects_a_value_out_of_range_by_its_name(cls):
    for name, option in inspect.signature(cls).parameters.items():
        if name != "objective" and not isinstance(option.default, bool):
            for value in ["misspelt"] if isinstance(option.default, str) else [math.nan, *[-1] * (name != "slope")]:
                with pytest.raises(ConfigError, match=name):
                    cls(**{name: value})
