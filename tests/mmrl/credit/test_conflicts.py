"""What a rule cannot work with is rejected before any weights load."""

import pytest

from mmrl import GRPO, PEPO, PGPO, VPPO, Perceval, VideoKTR, credit
from mmrl.advantages import RLOO
from mmrl.bonuses import LengthBonus
from mmrl.objectives import DrGRPO, SequenceMean
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module

COMBINATIONS = [
    (credit.AnchorCredit(), {"share_prefix": False}, "only the shared-prefix path"),
    (credit.AnchorCredit(layer=3), {}, "from 0 to 2"),
    (credit.FlowTracerCredit(), {"kind": "llava"}, "reads attention, which mmrl cannot do for llava"),
    (credit.AnchorCredit(), {"kind": "gemma3"}, "on the padded path, which they take since .* sliding_attention"),
    (credit.CoRTCredit(), {}, "'rubric' column, and the training records have none"),
    (credit.THRCredit(), {"rewards": ["Format"]}, "which completions are correct"),
    (credit.VERLCredit(), {"max_new_tokens": 2}, "over 2 tokens"),
    ([credit.HICRACredit(), credit.HICRACredit(phrases=["wait"])], {}, "with different settings"),
    (credit.GTPOCredit(), {"cls": PEPO}, "PEPOCredit before it would have no effect"),
    (credit.GRPOSCredit(), {"bonuses": [LengthBonus(0.2, 1, 4)]}, "bonuses would have no effect"),
    (credit.TEMPOCredit(), {"advantage": RLOO()}, "cannot follow RLOO"),
    (credit.TEMPOCredit(), {"objective": DrGRPO()}, "UnscaledAdvantage. Set --model.advantage GroupAdvantage"),
    ([credit.EMRLCredit(), credit.DelTACredit()], {}, "DelTACredit sorts completions by their rewards"),
    (credit.TSPMOCredit(), {"aggregation": SequenceMean()}, "every token must weigh the same"),
    (credit.RLZVPCredit(), {"dynamic_sampling": True}, "dynamic sampling drops those"),
    (credit.SGRPOCredit(), {}, "would drop none"),
    (credit.PositionCredit(start_step=1), {}, "when the run is over"),
    (credit.RTTCredit(), {}, "a reward named 'rubric'"),
]


@pytest.mark.parametrize(("rule", "options", "message"), COMBINATIONS, ids=[each[2] for each in COMBINATIONS])
def test_a_senseless_combination(tiny, rule, options, message):
    options = dict(options)
    module = make_module(options.pop("cls", GRPO), tiny(options.pop("kind", "qwen2_5_vl")), credit=rule, **options)
    with pytest.raises(ConfigError, match=message):
        fit(module)
    assert not hasattr(module, "policy")


@pytest.mark.parametrize("cls", [PEPO, PGPO, VPPO, VideoKTR, Perceval])
def test_a_recipes_own_rule_is_not_listed_again(cls):
    rule = getattr(credit, f"{cls.__name__}Credit")
    with pytest.raises(ConfigError, match=f"{rule.__name__} would be applied twice"):
        cls("unused", credit=rule(), **({"judge": len} if cls is Perceval else {}))


def test_it_may_follow_to_read_another_reward():
    module = Perceval("unused", judge=len, credit=credit.PercevalCredit(reward="style"))
    assert [rule.reward for rule in module.credit] == ["span_judge", "style"]


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (credit.AnchorCredit, "temperature", 0),
        (credit.CoRTCredit, "strength", 2),
        (credit.DelTACredit, "low", 1.2),
        (credit.FlowTracerCredit, "answer_pattern", "("),
        (credit.HICRACredit, "phrases", "let me check"),
        (credit.HICRACredit, "phrases", ["wait", " "]),
        (credit.THRCredit, "lean", -1.5),
    ],
)
def test_a_senseless_value(cls, name, value):
    with pytest.raises(ConfigError, match=name):
        cls(**{name: value})
