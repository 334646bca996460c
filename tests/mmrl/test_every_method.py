"""What must hold for every method. A new class in mmrl.credit or mmrl.objectives is found, and tested here, by itself.

It needs a case in LINES and a mention in the docs, and an entry in SMALL if its defaults cannot act on a few tokens.
"""

import inspect
import pkgutil
import re
import shlex
from copy import copy
from functools import cache
from importlib import import_module
from itertools import pairwise

import pytest
import torch
import yaml
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from mmrl import GRPO, Rollouts, advantages, credit, modules, objectives
from mmrl.advantages import GroupAdvantage
from mmrl.cli.trainer import TrainerCLI
from mmrl.credit import TokenCredit
from mmrl.credit.gae import GAE
from mmrl.objectives import Aggregation, ClippedObjective, Correction, LossTerm, Objective, SequenceMean, TokenMean
from mmrl.objectives.likelihood import CrossEntropy
from mmrl.objectives.loss import Loss
from mmrl.records.rollouts import Sampling
from mmrl.rewards.scoring import RewardSet
from mmrl.samplers import NativeSampler
from mmrl.signals import Models
from mmrl.signals.builtin import measure, resolve, resolve_live
from tests.helpers import ROOT, doc_examples, fit, flat, make_module, make_policy, prepare, relative_error
from tests.mmrl import talker

pytestmark = pytest.mark.usefixtures("loaded_once")

SMALL = {
    "ClippedObjective": {"dual_clip": 1.1},
    "SGRPOCredit": {"first_tokens": 2},
    "CoRTCredit": {"ramp_steps": 1},
    "MonteCarloCredit": {"points": 2, "branches": 2},
    "TGRPO": {"length_bonus": 0},
}


def classes(base, *packages):
    """Every class of this kind in the packages' files, exported or not, that is more than a base for others."""
    files = [f"{p.__name__}.{file.name}" for p in packages for file in pkgutil.iter_modules(p.__path__)]
    found = {cls for file in files for cls in vars(import_module(file)).values() if inspect.isclass(cls)}
    return sorted((cls for cls in found if issubclass(cls, base) and not inspect.isabstract(cls)), key=name_of)


def name_of(value):
    return value.__name__ if inspect.isclass(value) else None


RULES, OBJECTIVES = classes(TokenCredit, credit), classes(Objective, objectives)
# They need episodes or a critic: see environments/ and modules/test_ppo.py.
ELSEWHERE = [credit.GiGPOCredit, credit.PhaseCredit, credit.ToolUseCredit, GAE]
RULES = [cls for cls in RULES if cls not in ELSEWHERE]
OBJECTIVES.remove(CrossEntropy)  # it is SFT's alone: see modules/test_sft.py
METHODS = [cls for cls in classes(GRPO, modules) if not issubclass(cls, modules.Distill | modules.PPO)]
OTHERS = [cls for base in (Aggregation, Correction, LossTerm) for cls in classes(base, objectives)]
OTHERS.remove(objectives.RouterLoss)  # it has no value for a token, and needs experts: see policy/test_experts.py


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return talker.save_talker(tiny(), tmp_path_factory.mktemp("talker"))


class Bench:
    """Completions of a real model, with real signals, and the gradient that any parts give to their log-probs."""

    def __init__(self, model, device="cpu"):
        self.policy = make_policy(model).to(device)
        sampling = Sampling(4, 0.6, 8)
        self.drawn = NativeSampler()(self.policy, prepare(self.policy, talker.samples()), sampling)
        self.answers = cache(self._answers)
        self.rewards = RewardSet(
            [cls(name=name) for name, cls in (talker.REWARDS | {"span_judge": talker.Marks}).items()]
        )

    def _answers(self, kind, layout):
        """Each layout has its own copy, in which its signals gather."""
        lengths = self.drawn.lengths.clamp(max={"one token": 1, "empty": 0}.get(kind, 8))
        if kind in ("mixed", "tied"):
            lengths[[1, 5, 6]] = lengths.new_tensor([0, 1, 0])
        extra = 5 * (layout == "padded")
        mask = torch.arange(max(int(lengths.max()), 1) + extra).to(lengths.device) < lengths[:, None]
        ids = pad(self.drawn.completion_ids, (0, mask.shape[1] - 8)).where(mask, 40 if extra else 0)
        tokenizer = self.policy.adapter.tokenizer
        rollouts = Rollouts(
            prompts=self.drawn.prompts,
            group=self.drawn.group,
            completion_ids=ids,
            completion_mask=mask,
            truncated=lengths == 8,
            texts=[tokenizer.decode(row[kept], skip_special_tokens=True) for row, kept in zip(ids, mask, strict=True)],
            sampling=self.drawn.sampling,
        )
        self.rewards(rollouts, tokenizer)
        if kind == "tied":  # one group is all right, and the others all wrong
            right = (rollouts.group == 0).float()
            rollouts.rewards |= {"verdict": right, "format": right}
            rollouts.reward, rollouts.accuracy, rollouts.correct = 2 * right, right, right.bool()
        rollouts.set_advantage(GroupAdvantage()(rollouts.reward, rollouts.group))
        rollouts.old_logp = self.policy.measure(rollouts).logp
        rollouts.sampler_logp = rollouts.old_logp + wobble(mask, 0.5, 1.3)
        rollouts.step, rollouts.progress = 50, 0.8
        return rollouts

    def _continued(self, branches):
        found = NativeSampler().branch(self.policy, branches, self.drawn.sampling)
        self.rewards(found, self.policy.adapter.tokenizer)
        return found

    def gradient(self, parts, kind, layout):
        """The loss, and its gradient for each token, off-policy."""
        parts = [cls(**SMALL.get(cls.__name__, {})) for cls in parts]

        def of(base):
            return [part for part in parts if isinstance(part, base)]

        objective = (of(Objective) or [ClippedObjective()])[0]
        aggregation = (of(Aggregation) or [objective.aggregation or TokenMean()])[0]
        loss = Loss(objective, aggregation, of(LossTerm), *of(Correction))
        needs = [need for part in (*parts, aggregation) for need in part.needs]
        measured = self.answers(kind, layout)
        self.policy.options.micro_batch_tokens = 1 if layout == "split" else 4096
        signals = resolve(["logp", *needs, *loss.live])
        for name, signal in signals.items():
            if hasattr(signal, "from_branches") and name not in measured.signals:
                measured.signals[name] = signal.from_branches(measured, self._continued)
        with torch.no_grad():
            measure(signals.values(), measured, Models(self.policy))
        for _ in range(2):  # a rule with a memory does nothing on its first rollout
            update = measured.select(range(len(measured)))
            mask = update.completion_mask
            self._drift(update, resolve_live(loss.live), junk=7.0 * (layout == "padded"))
            for rule in of(TokenCredit):
                update.token_advantage = rule(update).where(mask, 0)
        assert update.token_advantage.isfinite().all()
        weights = aggregation(update)
        logp = (update.old_logp + wobble(mask, 0.6, 2.1)).where(mask, -3.0 * (layout == "padded")).requires_grad_()
        batches = [[0], [5, 1, 7], [6], [2, 3, 4, 8, 9, 10, 11]] if layout == "split" else [list(range(12))]
        if layout == "split":  # the loop also leaves out the completions that are said to add nothing
            active = loss.active(update)
            batches = [kept for rows in batches if (kept := [row for row in rows if active[row]])] or [[0]]
        total = sum(loss(logp[rows], update.select(rows), weights[rows])["loss"] for rows in batches)
        (gradient,) = torch.autograd.grad(total, logp)
        assert not gradient[~mask].any()
        return total.detach(), gradient[mask]

    def _drift(self, update, live, junk):
        """Move the reference and the live signals from the old policy, and put junk in the padding."""
        mask = update.completion_mask
        for name in {"ref_logp", *live} & set(update.signals):
            values = update.signals[name]
            noise = wobble(mask, 0.4, 0.7)
            update.signals[name] = values + (noise if values.ndim == 2 else noise[..., None] * (values + 5).tanh() * 4)
        for values in (*update.signals.values(), *update.token_rewards.values(), update.old_logp):
            values[~mask] = junk


def wobble(mask, size, pace):
    """Noise that does not depend on the padding."""
    phase = pace * torch.arange(mask.shape[1]) + 1.7 * torch.arange(len(mask))[:, None]
    return size * phase.sin().to(mask.device) * mask


@pytest.fixture(scope="module")
def bench(model):
    return Bench(model)


def test_every_rule_and_objective_is_exported():
    assert {cls.__name__ for cls in RULES} <= set(credit.__all__)
    assert {cls.__name__ for cls in OBJECTIVES} <= set(objectives.__all__)


@pytest.mark.parametrize("cls", [*RULES, *OBJECTIVES, *OTHERS], ids=name_of)
def test_it_is_finite_and_neither_padding_nor_micro_batches_change_it(bench, cls):
    for kind in ("mixed", "tied", "one token", "empty"):
        loss, gradient = whole = bench.gradient([cls], kind, "whole")
        assert loss.isfinite()
        assert gradient.isfinite().all()
        assert kind != "mixed" or gradient.any()
        assert kind != "empty" or loss == 0
        for layout in ("padded", "split"):
            torch.testing.assert_close(bench.gradient([cls], kind, layout), whole, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=name_of)
def test_every_rule_acts_under_every_objective(bench, objective):
    alone = {kind: bench.gradient([objective], kind, "whole")[1] for kind in ("mixed", "tied")}
    for rule in RULES:
        changes = (bench.gradient([rule, objective], kind, "whole")[1] - alone[kind] for kind in alone)
        assert any(1e-3 < change.norm() / alone["mixed"].norm() < 1e3 for change in changes), rule


LINES = [
    "--model PEPO",
    "--model VideoKTR",
    "--model VPPO",
    "--model PGPO",
    "--model TGRPO",
    "--model PAPO",
    "--model Perceval --model.judge my_rewards.py:unsupported",
    "--model.objective ClippedObjective --model.objective.dual_clip 3 --model.passes 2",
    "--model DAPO",
    "--model.objective DrGRPO",
    "--model.objective GSPO --model.passes 2",
    "--model.objective CISPO --model.passes 2",
    "--model.objective SoftSAPO --model.passes 2",
    "--model.objective ASPO --model.passes 2",
    "--model.objective KPO --model.passes 2",
    "--model.objective CPPO --model.passes 2",
    "--model.objective WAPO",
    "--model.objective DHPO --model.passes 2",
    "--model.objective MinPRO --model.passes 2",
    "--model.objective SearchSAPO --model.passes 2",
    "--model.objective SAOLoss --model.passes 2",
    "--model.objective TROLL --model.passes 2",
    "--model.objective DivergenceWeighted --model.passes 2",
    "--model.objective SpanRatio --model.passes 2",
    "--model.objective TwoSpanObjective --model.credit TwoSpanCredit --model.passes 2",
    "--model.advantage RLOO",
    "--model.advantage UnscaledAdvantage",
    "--model.advantage PerRewardAdvantage",
    "--model.aggregation SequenceMean",
    "--model.aggregation ConstantMean",
    "--model.aggregation BalancedMean",
    "--model.dynamic_sampling true",
    "--model.rewards+=Overlong",
    "--model.credit DropTruncatedCredit",
    "--model.kl_coef 0.04",
    "--model.loss_terms+=ReferenceKL --model.loss_terms.estimator k2",
    "--model.loss_terms+=SENTLoss --model.aggregation SequenceMean",
    "--model.correction TruncatedCorrection",
    "--model.correction MaskedCorrection",
    "--model.correction IcePop",
    "--model.credit RTTCredit",
    "--model.credit FSPOCredit",
    "--model.credit REDCredit",
    "--model.credit A3POCredit",
    "--model.credit RLZVPCredit --model.aggregation SequenceMean",
    "--model.credit EMRLCredit",
    "--model.credit R3RankingCredit",
    "--model.credit GTPOCredit",
    "--model.credit GRPOSCredit",
    "--model.credit AEMCredit",
    "--model.credit PerplexityCredit",
    "--model.credit ERPOCredit",
    "--model.credit EGSPOCredit",
    "--model.credit DelTACredit",
    "--model.credit VERLCredit",
    "--model.credit THRCredit",
    "--model.credit FlowTracerCredit",
    "--model.credit AnchorCredit",
    "--model.credit CoRTCredit",
    "--model.credit HICRACredit",
    "--model.credit PositionCredit",
    "--model.credit TEMPOCredit",
    "--model.credit TSPMOCredit",
    "--model.credit SGRPOCredit",
    "--model.credit MonteCarloCredit",
    "--model.objective TurnRatio --model.aggregation TurnMean --model.passes 2",
]
OPTIONS = {"group_size": 4, "max_new_tokens": 8, "temperature": 0.6, "learning_rate": 1e-3, "max_grad_norm": None}


def settings(part):
    return {name: value for name, value in vars(part).items() if name != "_arguments"}


class Runs:
    """Two updates on a clip, a text and an image, from a config file and a command line."""

    def __init__(self, model):
        self.model = model
        self.baselines = {}

    def build(self, line):
        words = shlex.split(line)
        for option, name in pairwise(shlex.split(line)):
            words += [f"{option}.{key}={value}" for key, value in SMALL.get(name, {}).items()]
        if "--model.correction" in words:
            words += ["--model.sampler", f"{talker.__name__}.HotSampler"]
        if "rewards" in line:
            return TrainerCLI(None, ["--config", "run.yaml", "--config", "rewards.yaml", *words]).model
        module = TrainerCLI(None, ["--config", "run.yaml", *words]).model  # five rewards are slow to parse
        module.rewards = RewardSet([kind(name=name) for name, kind in talker.REWARDS.items()])
        return module

    def gradients(self, module):
        recorder = fit(module, 2, DataLoader(talker.samples(), batch_size=3, collate_fn=list))
        assert len(recorder.gradients) == 2
        return flat(recorder.gradients)

    def grpo(self, like, **parts):
        """GRPO, with as many passes and the same sampler."""
        parts = {"aggregation": TokenMean(), "advantage": GroupAdvantage(), **parts}
        key = (like.passes, type(like.sampler), *((type(part), *settings(part).values()) for part in parts.values()))
        if key not in self.baselines:
            rewards = [kind(name=name) for name, kind in talker.REWARDS.items()]
            options = {"rewards": rewards, "passes": like.passes, "sampler": copy(like.sampler), **OPTIONS, **parts}
            self.baselines[key] = self.gradients(make_module(GRPO, self.model, **options))
        return self.baselines[key]


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rewards = [
        {"class_path": f"{talker.__name__}.{kind.__name__}", "init_args": {"name": name}}
        for name, kind in talker.REWARDS.items()
    ]
    config = {"model": {"model_name": model, **OPTIONS}, "data": {"train": "builtin:digits@train"}}
    (folder / "run.yaml").write_text(yaml.dump(config))
    (folder / "rewards.yaml").write_text(yaml.dump({"model": {"init_args": {"rewards": rewards}}}))
    (folder / "my_rewards.py").write_text("def unsupported(completion):\n    return ['<answer>', 'check']\n")
    (folder / "my_methods.py").write_text(doc_examples("methods.md", "python")[0])
    (folder / "combined.yaml").write_text(doc_examples("methods.md", "yaml")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        yield Runs(model)


def recipe(cls):
    return cls("unused", **({"judge": len} if cls is modules.Perceval else {}))


def test_every_method_has_a_case_and_is_named_in_the_docs():
    kinds = [getattr(advantages, name) for name in advantages.__all__] + METHODS
    exported = [cls for cls in (*RULES, *OBJECTIVES, *OTHERS) if cls.__name__ in (*credit.__all__, *objectives.__all__)]
    run = {"GRPO", *re.findall(r"\w+", " ".join(LINES))}
    for cls in METHODS:  # a part that a recipe brings is run with it
        run |= {type(part).__name__ for part in recipe(cls).parts if cls.__name__ in run}
    assert [cls.__name__ for cls in (*kinds, *exported) if cls.__name__ not in run] == []
    named = {word for page in (ROOT / "docs").glob("*.md") for word in re.findall(r"\w+", page.read_text("utf-8"))}
    assert [cls.__name__ for cls in (*kinds, *exported) if cls.__name__ not in named] == []


EXAMPLES = ["--config combined.yaml", "--model.objective my_methods.Reinforce --model.passes 2"]


@pytest.mark.filterwarnings("ignore:With max_new_tokens at")
@pytest.mark.parametrize("line", LINES + EXAMPLES, ids=lambda line: re.sub(r"--model\.?", "", line).strip())
def test_a_config_line_trains_with_a_gradient_that_is_not_grpos(runs, line):
    module = runs.build(line)
    gradients = runs.gradients(module)
    assert relative_error(gradients, runs.grpo(module)) > 1e-3
    # A method that brings its own average must also differ by more than that.
    own = {"aggregation": module.loss.aggregation, "advantage": module.advantage}
    if not re.fullmatch(r"--model\.(aggregation \w+|advantage \w+|objective DrGRPO)", line):
        assert relative_error(gradients, runs.grpo(module, **own)) > 1e-3


@pytest.mark.parametrize("passes", [1, 2])
def test_rounding_alone_makes_no_such_difference(runs, passes):
    module = runs.build(f"--model.passes {passes} --model.micro_batch_tokens 1")
    assert relative_error(runs.gradients(module), runs.grpo(module)) < 1e-4


# The average, the clips (low, high and dual), kl_coef, and whether sampling is dynamic.
RECIPES = {
    "GRPO": (TokenMean, (0.2, 0.2), 0, False),
    "DAPO": (TokenMean, (0.2, 0.28, 3), 0, True),
    "PEPO": (SequenceMean, (0.2, 0.2), 0.001, False),
    "VideoKTR": (SequenceMean, (0.2, 0.2), 0.04, False),
    "VPPO": (TokenMean, (0.2, 0.28, 3), 0, True),
    "PGPO": (TokenMean, (0.2, 0.28, 3), 0, True),
    "TGRPO": (SequenceMean, (0.2, 0.2), 0.04, False),
    "PAPO": (TokenMean, (0.2, 0.3, 3), 0.01, False),
    "Perceval": (TokenMean, (0.2, 0.28, 3), 0.01, False),
}


@pytest.mark.parametrize("cls", METHODS, ids=name_of)
def test_what_each_recipe_sets(cls):
    module, (average, clips, kl_coef, dynamic) = recipe(cls), RECIPES[cls.__name__]
    assert isinstance(module.loss.aggregation, average)
    assert settings(module.loss.objective) == settings(ClippedObjective(*clips))
    assert sum(term.coef for term in module.loss.terms if term.name == "kl") == kl_coef
    assert module.dynamic_sampling == dynamic


def test_a_parts_help_lists_its_options(mmrl):
    status, printed = mmrl("fit", "--model.objective.help", "GSPO")
    assert not status
    assert "clip_high" in printed
