"""Every way to learn from a teacher or from pairs, through the real loop."""

import json
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mmrl.datamodules import ImageDataModule
from torch.nn.functional import logsigmoid

from mmrl import DPO, GRPO, TGDPO, TREG, MMRLError, Teacher, credit, distillation
from mmrl.cli.trainer import TrainerCLI
from mmrl.distillation import AOPD, OPDCredit, TeacherKL
from mmrl.records.sample import Response
from tests.helpers import (
    ROOT,
    doc_commands,
    doc_examples,
    fit,
    flat,
    make_policy,
    make_trainer,
    picture,
    read_metrics,
    relative_error,
    write_jsonl,
)
from tests.mmrl.teachers.models import build, data, distil, records, save_teacher

pytestmark = pytest.mark.usefixtures("loaded_once")
# The config lines of the page's tables.
LINES = re.findall(r"^\|[^|]*\| `(--model[^`]*)`", (ROOT / "docs/distillation.md").read_text("utf-8"), re.MULTILINE)


@pytest.fixture(scope="module")
def teachers(tiny, tmp_path_factory):
    names = ["TEACHER", "OTHER"]
    return {name: save_teacher(tiny(), tmp_path_factory.mktemp(name), seed) for seed, name in enumerate(names, 1)}


def pairs():
    sides = [("A cat.", "No"), ("Nothing to see here.", "A dog, I think."), ("Yes", "They differ."), ("1", "2")]
    columns = {"solution": ["S"] * 4, "skill": ["Look."] * 4, "teacher_id": ["math", "charts"] * 2}
    return [
        replace(each, responses=[Response(bad, 0.0), Response(good, 1.0)])
        for each, (good, bad) in zip(records(crop=[[0, 0, 40, 40]] * 4, **columns), sides, strict=True)
    ]


def test_the_page_has_a_line_for_every_method():
    by_turn = {"ADRSCredit", "AgentOPSDCredit", "OPIDCredit"}  # in tools.md
    assert set(distillation.__all__) - {"Distillation"} - by_turn <= set(re.findall(r"\w+", " ".join(LINES)))


@pytest.mark.parametrize("line", LINES, ids=lambda line: re.sub(r"--model\.?", "", line).strip()[:60])
def test_a_line_of_the_page_trains_alike_in_any_micro_batches(tiny, terse, teachers, line):
    words = shlex.split(re.sub("|".join(teachers), lambda found: teachers[found[0]], line))
    words = ["--model", "Distill", "--model.teacher", teachers["TEACHER"], *words] if words[0] != "--model" else words
    words += ["--model.model_name", terse if "RLCSD" in line else tiny(), "--model.max_new_tokens", "4"]
    words += ["--model.max_grad_norm", "null", "--model.rewards", "[tests.helpers.Checksum]"]

    def gradient(*more):
        return fit(TrainerCLI(None, [*words, *more]).model, data=data(pairs())).gradients[0]

    assert relative_error(gradient("--model.micro_batch_tokens", "1"), gradient()) < 1e-4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_teachers_name_and_its_options_on_one_command_line_are_both_kept(order, in_file, tmp_path):
    given = [["--model.teacher", "some/model"], ["--model.teacher.crop", "true"]][::order]
    if in_file:
        teacher = "some/model" if order == 1 else {"crop": True}
        (tmp_path / "a.yaml").write_text(json.dumps({"model": {"init_args": {"teacher": teacher}}}))
        given[0] = ["--config", str(tmp_path / "a.yaml")]
    teacher = TrainerCLI(None, ["--model", "Distill", "--model.model_name", "x", *given[0], *given[1]]).model.teacher
    assert (teacher.model_name, teacher.crop) == ("some/model", True)


@pytest.mark.parametrize("form", [[], ["--model.method", "jsd"]])
def test_an_option_of_a_method_asks_for_its_class(mmrl, form):
    status, printed = mmrl("fit", "--model", "Distill", *form, "--model.method.top_k", 5)
    assert status == 1
    assert "--model.method TeacherDivergence" in printed


@pytest.mark.parametrize("method", ["sampled", "reverse_kl"])
def test_one_more_line_distils_only_the_tokens_that_depend_on_the_image(tiny, teachers, method):
    options = {"teacher": teachers["TEACHER"], "method": method, "min_new_tokens": 5}
    whole, part = (distil(tiny(), credit=rule, **options) for rule in (None, credit.VPPOCredit(scale_min=1)))
    every, kept = whole.rollouts[0].token_advantage, part.rollouts[0].token_advantage
    assert (kept != 0).sum(dim=1).tolist() == [2, 2, 5, 5, 2, 2, 2, 2]  # the second prompt has no image
    torch.testing.assert_close(kept[kept != 0], every[kept != 0])
    assert relative_error(part.gradients[0], whole.gradients[0]) > 0.1


RULES = [getattr(credit, name) for name in credit.__all__ if name not in ("TokenCredit", "CoRTCredit", "ToolUseCredit")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_without_a_reward_every_rule_trains_or_says_that_it_needs_one(tiny, rule):
    try:
        module = build(tiny(), teacher=Teacher(hint="Hm."), credit=rule(), max_new_tokens=17)
    except MMRLError as error:
        assert "--model.use_rewards true" in str(error)  # noqa: PT017
    else:
        assert fit(module, data=data(records()[:1])).gradients[0].isfinite().all()


def test_beside_a_reward_the_gradient_is_the_sum_of_both(tiny, teachers):
    rl = distil(tiny(), cls=GRPO).gradients[0]
    for method in ("sampled", "jsd"):
        options = {"teacher": teachers["TEACHER"], "method": method}
        alone, both = (distil(tiny(), use_rewards=each, **options).gradients[0] for each in (False, True))
        assert relative_error(both, rl + alone) < 1e-4
        assert relative_error(both, alone) > 0.01


def test_methods_that_reduce_to_others(tiny, teachers):
    def gradients(**options):
        return flat(distil(tiny(), 2, **options).gradients)

    opd = gradients(teacher=teachers["TEACHER"], method=OPDCredit())
    assert relative_error(gradients(teacher=teachers["TEACHER"], method=AOPD(threshold=1)), opd) < 1e-3
    with_kl = gradients(cls=GRPO, kl_coef=0.5)
    assert relative_error(gradients(cls=GRPO, teacher=Teacher(), loss_terms=[TeacherKL(0.5)]), with_kl) < 1e-4


def dpo(model, cls=DPO, steps=2, **options):
    module = cls(model, learning_rate=1e-3, max_grad_norm=None, max_new_tokens=1, **options)
    return module, fit(module, steps, ImageDataModule(pairs(), pairs(), batch_size=4, shuffle=False, num_workers=0))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3"])
def test_dpo_starts_at_log_2_and_has_the_gradient_of_plain_forward_passes(tiny, kind):
    first, _ = dpo(tiny(kind), steps=1, beta=0.5)
    _, seen = dpo(tiny(kind), beta=0.5)
    policy, reference = (make_policy(tiny(kind), share_prefix=False) for _ in range(2))
    policy.load_state_dict(first.policy.state_dict())
    rollouts = seen.rollouts[1]
    assert rollouts.texts[:2] == ["A cat.", "No"]
    ratios = (policy.score(rollouts).logp - reference.measure(rollouts).logp).sum(dim=1)
    loss = -logsigmoid(0.5 * (ratios[::2] - ratios[1::2])).mean()
    loss.backward()
    assert [each["train/loss"] for each in seen.metrics] == pytest.approx([math.log(2), loss.item()], abs=1e-4)
    assert relative_error(seen.gradients[1], flat(w.grad for w in policy.parameters() if w.requires_grad)) < 1e-3
    assert first.trainer.callback_metrics["val/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert first.trainer.callback_metrics["val/rewards/accuracies"] == seen.metrics[1]["train/rewards/accuracies"] == 1


def test_the_token_level_forms_are_dpo_where_they_should_be(tiny, teachers):
    plain = flat(dpo(tiny())[1].gradients)
    for options, same in [
        ({"cls": TGDPO, "teacher": tiny()}, True),
        ({"cls": TGDPO, "teacher": teachers["TEACHER"]}, False),
        ({"cls": TREG, "better_hint": "Redo {{ completion }}", "worse_hint": "Redo {{ completion }}"}, True),
        ({"cls": TREG, "better_hint": "Improve {{ completion }}", "worse_hint": "Spoil it"}, False),
    ]:
        assert (relative_error(flat(dpo(tiny(), **options)[1].gradients), plain) < 1e-3) == same, options


def test_dpo_on_sampled_groups_pairs_the_best_with_the_worst(tiny):
    rollouts = fit(build(tiny(), DPO, group_size=4), data=data()).rollouts[0]
    for rows in rollouts.groups().values():
        rewards, signs = rollouts.reward[rows], rollouts.token_advantage[rows, 0]
        assert (rewards[signs == 1].tolist(), rewards[signs == -1].tolist()) == ([rewards.max()], [rewards.min()])


def test_a_record_that_is_no_pair_is_named_and_a_model_is_validated_without_training(tiny):
    with pytest.raises(MMRLError, match=r"What is this.*no preference pair.*--data.columns"):
        fit(DPO(tiny()), data=data())
    (found,) = make_trainer().validate(DPO(tiny(), max_new_tokens=1), ImageDataModule(val=pairs(), num_workers=0))
    assert found["val/loss"] == pytest.approx(math.log(2))


def test_the_pages_commands_and_the_shading_by_the_teachers_gap(project, mmrl, tiny, teachers):
    picture(0).save("1.png")
    Path("pairs.jsonl").write_text(doc_examples("distillation.md", "json")[0] * 4)
    write_jsonl(project / "train.jsonl", [{"problem": "<image>?", "images": ["1.png"], "answer": "1"}] * 4)
    Path("more.yaml").write_text(doc_examples("distillation.md", "yaml")[0])
    short = ["--model.model_name", tiny(), "--model.max_new_tokens", 3, "--data.num_workers", 0]
    short += ["--data.batch_size", 4]
    _, from_model, from_pairs = doc_commands("distillation.md")
    for number, words in enumerate([[*from_model, "--model.teacher", teachers["TEACHER"]], from_pairs]):
        status, printed = mmrl(*words, *short, "--trainer.accelerator", "cpu")
        assert status == 0, printed
        assert read_metrics(project / f"runs/version_{number}")[0]["train/grad_norm"] > 0
    assert mmrl("fit", "--config", "more.yaml", "--data.train", "train.jsonl", "--seed_everything", 0, *short)[0] == 0
    for number, shaded in enumerate([True, False, True]):
        page = (project / f"runs/version_{number}/report.html").read_text()
        assert ("teacher gap " in page, 'id="by-gap"' in page) == (shaded, shaded)
    # A saved config holds the teacher whole.
    assert mmrl("fit", "--config", "runs/version_2/config.yaml")[0] == 0
    assert (
        read_metrics(project / "runs/version_3")[0]["train/loss"]
        == read_metrics(project / "runs/version_2")[0]["train/loss"]
    )

    words = ["explain", "--model", tiny(), "--image", "1.png", "--prompt", "What?", "--completion", "A cat"]
    for teacher, has_gap in [(["--teacher", tiny()], False), (["--teacher_hint", "{{ A cat"], True)]:
        assert mmrl(*words, *teacher, "--out", "page.html", "--json", "page.json")[0] == 0
        gap = torch.tensor(json.loads(Path("page.json").read_text())["signals"]["teacher"])
        assert (len(gap), gap.abs().max() > 1e-4) == (5, has_gap)
        assert "Teacher gap" in Path("page.html").read_text()
