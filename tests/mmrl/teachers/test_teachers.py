"""What a teacher scores, against the model's own forward."""

import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mmrl.datamodules import ImageDataModule, VideoDataModule
from torch.utils._python_dispatch import TorchDispatchMode

from mmrl import GRPO, OPSD, MMRLError, Teacher, VisionOPD
from mmrl.distillation import SCOPE, RLCSDCredit, TeacherDivergence
from mmrl.policy import vocabulary
from mmrl.rewards import BoxIoU, Completion
from mmrl.teachers import RoutedTeacher
from mmrl.teachers.hints import Hint
from mmrl.teachers.lessons import Lesson
from mmrl.utils.errors import ConfigError
from tests.datamodules.clips import write_clip
from tests.helpers import Recorder, fit, flat, make_policy, make_trainer, picture, relative_error, sample, write_jsonl
from tests.mmrl.teachers.models import build, data, distil, plain_logp, records, rows_of, save_teacher
from tests.tiny import ALL_FAMILIES, OTHER_MODELS


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    """It is deeper than the policy, and its LM head has more spare rows."""
    size = json.loads(Path(tiny(), "config.json").read_text())["text_config"]["vocab_size"]
    sizes = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4, "vocab_size": size + 20}
    return save_teacher(tiny(), tmp_path_factory.mktemp("other"), **sizes)


def hinted(each, hint):
    *content, last = each.messages[0]["content"]
    content += [last] * (last["type"] != "text")
    return [{"role": "user", "content": [*content, {"type": "text", "text": f"{last.get('text', '')}\n\n{hint}"}]}]


def assert_scores(module, rollouts, folder, view=lambda each: (each.messages, each.images), **options):
    for row, each, ids in rows_of(rollouts):
        expected = plain_logp(folder, *view(each), ids, module.policy.vocabulary.banned_ids, **options)
        found = rollouts.signals["teacher_logp"][row, : len(ids)]
        torch.testing.assert_close(found, expected.gather(1, ids[:, None])[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("teacher", "options"),
    [
        ("apart", {"temperature": 0.7, "min_new_tokens": 2}),
        ("apart", {"method": "forward_kl", "share_prefix": False}),
        ({}, {"method": "jsd", "lora": {"rank": 2}}),
        ({"sync_steps": 1}, {"method": "sampled"}),
        ({"ema_decay": 0.9, "crop": True}, {"freeze_vision": False}),
    ],
)
def test_a_teacher_with_the_policys_weights_and_prompt_has_no_gap(tiny, teacher, options):
    teacher = Teacher(tiny()) if teacher == "apart" else Teacher(**teacher)
    metrics = distil(tiny(), samples=records(crop=[[0, 0, 1, 1]] * 4), teacher=teacher, **options).metrics[0]
    assert metrics["train/teacher_share"] == (0.75 if teacher.crop else 1)
    assert metrics["train/teacher_abs_gap"] < 1e-5
    assert abs(metrics["train/loss"]) < 1e-5
    assert metrics["train/grad_norm"] < 1e-4
    assert "train/reward" not in metrics


@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 1}, {"share_prefix": False}])
def test_the_divergence_and_its_gradient_are_those_of_plain_forward_passes(tiny, other, options, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_TOKENS", 7)
    module = build(tiny(), teacher=other, temperature=0.8, **options)
    seen = fit(module, data=data())
    rollouts, policy = seen.rollouts[0], make_policy(tiny(), share_prefix=False)
    assert_scores(module, rollouts, other, temperature=0.8)
    banned = policy.vocabulary.banned_ids
    q = torch.cat([plain_logp(other, x.messages, x.images, ids, banned, 0.8) for _, x, ids in rows_of(rollouts)])
    policy.eval()
    p = policy.distribution(policy.states(rollouts)[0], torch.tensor([True]), 0.8)[:, : q.shape[1]]
    loss = (p.exp() * (p - q)).sum(dim=1).mean()
    loss.backward()
    assert seen.metrics[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert relative_error(seen.gradients[0], flat(w.grad for w in policy.parameters() if w.requires_grad)) < 1e-4
    assert not any(prompt.taught for prompt in rollouts.prompts)


def test_a_top_k_that_is_kept_gives_what_the_hidden_states_do(tiny, other):
    whole, top = (distil(tiny(), teacher=other, method=TeacherDivergence(0, top_k=k)) for k in (None, 999))
    assert relative_error(top.gradients[0], whole.gradients[0]) < 1e-4


def test_no_tensor_has_the_vocabulary_for_more_than_a_chunk_of_tokens(tiny, other, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_TOKENS", 11)
    module, rows = build(tiny(), teacher=other, method="jsd", max_new_tokens=13), set()
    width = module.preparer.adapter.config.text_config.vocab_size

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] in (width, width + 20):
                rows.add(result.numel() // result.shape[-1])
            return result

    with Shapes():
        seen = fit(module, data=data())
    assert seen.rollouts[0].lengths.max() == 13
    assert max(rows - {module.policy.model.config.text_config.hidden_size}) == 11  # the first is the LM head


@pytest.mark.parametrize("kind", ALL_FAMILIES + OTHER_MODELS)
def test_a_hint_and_a_crop_in_every_family(tiny, kind):
    samples = records(
        why=["Count.", None, "Look left.", "Yes"], crop=[[8, 4, 60, 50], None, picture(9), [0, 0, 0.5, 1]]
    )
    module = build(tiny(kind), teacher=Teacher(hint="Hint: {{ why }}", crop=True), group_size=1, learning_rate=0)
    seen = fit(module, data=data(samples))
    rollouts = seen.rollouts[0]

    def view(each):
        crop = each.columns["crop"]
        box = crop if crop == [8, 4, 60, 50] else (0, 0, 42, 56)
        return hinted(each, f"Hint: {each.columns['why']}"), [
            each.images[0].crop(box) if isinstance(crop, list) else crop,
            *each.images[1:],
        ]

    assert_scores(module, rollouts.select([0, 2, 3]), tiny(kind), view)
    assert not rollouts.loss_mask[1].any()
    assert not any("Hint" in prompt.text for prompt in rollouts.prompts)
    assert seen.metrics[0]["train/grad_norm"] > 0


def test_a_teacher_at_twice_the_resolution(tiny):
    small, large = ({"size": {"shortest_edge": side**2, "longest_edge": side**2}} for side in (56, 112))
    module = build(tiny(), processor_kwargs=small, teacher=Teacher(processor_kwargs=large))
    rollouts = fit(module, data=data()).rollouts[0]
    assert_scores(module, rollouts, tiny(), **large)
    (teachers,) = rollouts.prompts[0].for_teachers.values()
    assert teachers.vision_mask.sum() > 3 * rollouts.prompts[0].vision_mask.sum()


def test_a_teacher_with_more_frames_and_a_crop_from_a_file(tiny, tmp_path):
    write_clip(str(tmp_path / "a.mp4"), count=16, rate=2)
    picture(0).save(tmp_path / "a.png")
    picture(1, 112, 56).save(tmp_path / "part.png")
    path = write_jsonl(
        tmp_path / "data.jsonl",
        [{"problem": "When?", "video": "a.mp4"}, {"problem": "What?", "image": "a.png", "bbox_images": ["part.png"]}],
    )

    def views(teacher):
        options = {"batch_size": 2, "shuffle": False, "num_workers": 0}
        source = VideoDataModule(str(path), num_frames=2, columns={"crop": "bbox_images"}, **options)
        prompts = fit(build(tiny(), teacher=teacher), data=source).rollouts[0].prompts
        return [[each.media[0] for each in prompt.for_teachers.values()] for prompt in prompts]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*looks like media")
        [clip], _ = views(Teacher(num_frames=6))
        nothing, [crop] = views(Teacher(crop=True))
    assert (len(clip.times), clip.times[-1]) == (6, 7.5)
    assert (nothing, crop.pixels.shape[2:]) == ([], (56, 112))


def test_each_domain_has_its_teacher(tiny, other):
    samples, teachers = records(teacher_id=["a", "b", "b", "a"]), {"a": other, "b": Teacher(hint="Think."), "c": tiny()}
    routed = distil(tiny(), samples=samples, teacher=RoutedTeacher(teachers))
    alone = [
        distil(tiny(), samples=[x for x in samples if x.columns["teacher_id"] == n], teacher=teachers[n]) for n in "ab"
    ]
    tokens = [int(each.rollouts[0].lengths.sum()) for each in alone]
    expected = sum(count * each.gradients[0] for count, each in zip(tokens, alone, strict=True)) / sum(tokens)
    assert relative_error(routed.gradients[0], expected) < 1e-4
    with pytest.raises(MMRLError, match=r"No picture.*'teacher_id' is 'b', for which there is no teacher"):
        distil(tiny(), samples=samples, teacher=RoutedTeacher({"a": other}))


def test_domains_cannot_have_two_moving_averages():
    with pytest.raises(MMRLError, match="share one copy of the policy for ema_decay"):
        RoutedTeacher({"a": Teacher(ema_decay=0.9), "b": Teacher(ema_decay=0.99)})


def test_a_teacher_that_needs_trust_names_the_option_that_exists(tiny, monkeypatch):
    def refuse(origin):
        raise ConfigError("Set --model.trust_remote_code true, or change --model.model_name.")

    monkeypatch.setattr("mmrl.teachers.roster.load_adapter", refuse)
    with pytest.raises(MMRLError, match=r"--model\.trust_remote_code.*--model\.teacher\.model_name"):
        distil(tiny(), teacher=tiny())


class Weights(Recorder):
    def on_train_epoch_start(self, trainer, module):
        if not trainer.global_step:
            self.policy, self.teacher = [], []
            self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        self.policy.append(flat(w for w in module.parameters() if w.requires_grad))
        (weights,) = module.teachers.state().values()
        self.teacher.append(flat(weights.values()))


def test_a_copy_and_a_moving_average_follow_the_policy_and_score_with_their_own_weights(tiny):
    copy, average = Weights(), Weights()
    module = build(tiny(), teacher=Teacher(sync_steps=2, hint="Hm."), freeze_vision=False)
    second = fit(module, 3, data(), callbacks=[copy]).rollouts[1]
    assert_scores(module, second, tiny(), lambda each: (hinted(each, "Hm."), each.images))
    torch.testing.assert_close(copy.teacher, [copy.policy[step] for step in (0, 0, 2, 2)], atol=0, rtol=0)
    fit(build(tiny(), teacher=Teacher(ema_decay=0.75, hint="Hm.")), 2, data(), callbacks=[average])
    start, first, last = average.policy
    torch.testing.assert_close(average.teacher[2], (0.75 * start + 0.25 * first) * 0.75 + 0.25 * last)
    assert (last - start).abs().max() > 1e-3


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_run_equals_an_unbroken_one_with_its_moving_average(tiny, tmp_path, lora):
    def module():
        return build(tiny(), VisionOPD, lora=lora, learning_rate=1e-2)

    samples = records(crop=[[0, 0, 40, 40]] * 4)
    whole, first = fit(module(), 4, data(samples)), module()
    fit(first, 2, data(samples))
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit(module(), 4, data(samples), ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed.gradients, whole.gradients[2:], atol=0, rtol=0)
    assert type(VisionOPD.load_from_checkpoint(tmp_path / "last.ckpt").teacher) is Teacher


def test_a_checkpoints_teacher_is_restored_only_with_trust(tiny, other, tmp_path):
    module = build(tiny(), teacher=other)
    fit(module, data=data())
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match="teacher"):
        assert type(module).load_from_checkpoint(tmp_path / "last.ckpt", trust_checkpoint=False).teacher is None
    assert type(module).load_from_checkpoint(tmp_path / "last.ckpt", trust_checkpoint=True).teacher.model_name == other


def test_the_starting_model_teaches_with_the_solution_and_never_changes(tiny):
    module = build(tiny(), OPSD, learning_rate=1e-2)
    rollouts = fit(module, 2, data(records(solution=["S"] * 4))).rollouts[1]
    hint = "Here is a reference solution:\nS\nNow solve the problem in your own words."
    assert_scores(module, rollouts, tiny(), lambda each: (hinted(each, hint), each.images), temperature=1.1)


def test_an_option_of_the_teacher_leaves_the_methods_other_defaults():
    def of(teacher):
        found = VisionOPD("x", teacher=teacher).teacher.members[0]
        return found.ema_decay, found.crop

    assert of(Teacher(max_prompt_tokens=9)) == of(None) == (0.95, True)
    assert of("other") == of(RoutedTeacher({"a": Teacher(sync_steps=2)})) == (None, True)
    assert of(Teacher(ema_decay=0.5, crop=False)) == (0.5, False)
    assert "solution" in OPSD("x", teacher=Teacher(ema_decay=0.999)).teacher.hint.variables
    assert OPSD("x", teacher=Teacher(hint="Hm.")).teacher.hint.template == "Hm."


def test_only_correct_completions_are_distilled_and_count_in_the_divisor(tiny, other):
    seen = distil(tiny(), teacher=Teacher(other, completions="correct"), method="sampled", group_size=8)
    rollouts = seen.rollouts[0]
    assert 0 < rollouts.correct.sum() < len(rollouts)
    assert torch.equal(rollouts.loss_mask.any(dim=1), rollouts.correct)
    assert seen.metrics[0]["train/loss"] == pytest.approx(-seen.metrics[0]["train/teacher_gap"], abs=1e-5)


def test_a_sibling_is_never_the_completion_itself_and_a_wrong_one_holds_an_answer():
    texts, correct = ["one", "two", "three", "<think>four", "five"], [True, False, False, False, False]
    group, hint = [Completion(text, sample("?")) for text in texts], Hint("{{ sibling }}", None)
    assert hint(group, correct, 0) == [None, "one", "one", "one", "one"]
    wrong = zip(*(hint.with_wrong_sibling(number)(group, correct, 0) for number in range(4)), strict=True)
    for own, hints in zip(texts, wrong, strict=True):
        assert sorted(filter(None, hints)) == sorted({"two", "three", "five"} - {own})
    hint = Hint("{{ sibling | default('solution') }}", None)
    assert (hint(group, correct, 0)[0], hint.with_wrong_sibling(3)(group, correct, 0)) == ("solution", [None] * 5)


def test_a_users_function_gives_each_completion_its_hint(tiny, tmp_path):
    (tmp_path / "hints.py").write_text(
        "def skill(completion):\n    return f'Not {completion.ids[0]}' if completion.sample.images else None\n"
        "def broken(completion):\n    return 1 / 0\n"
    )
    module = build(tiny(), teacher=Teacher(hint_function=f"{tmp_path}/hints.py:skill"))
    rollouts = fit(module, data=data()).rollouts[0]
    assert not rollouts.signals["teacher_mask"][2:4].any()
    for row in (0, 1):
        hint = f"Not {rollouts.completion_ids[row, 0]}"
        assert_scores(module, rollouts.select([row]), tiny(), lambda each, hint=hint: (hinted(each, hint), each.images))
    with pytest.raises(MMRLError, match=r"What is this.*the hint broken raised ZeroDivisionError"):
        distil(tiny(), teacher=Teacher(hint_function=f"{tmp_path}/hints.py:broken"))


def with_tokenizer(source, folder, change):
    folder = Path(shutil.copytree(source, folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text(change((folder / name).read_text(), name))
    return str(folder)


def test_the_end_token_is_mapped_by_its_role(tiny, tmp_path):
    def swap(text, name):
        return text.replace('"eos_token": "<|end|>"', '"eos_token": "<|pad|>"')

    module = build(tiny(), teacher=with_tokenizer(tiny(), tmp_path / "base", swap))
    tokenizer, (seat,) = module.preparer.adapter.tokenizer, module.teachers._seats
    aligned = seat.scorer.alignment(torch.arange(len(tokenizer) + 1.0)[None])[0]
    assert aligned[[0, tokenizer.eos_token_id, -1]].tolist() == [0, tokenizer.pad_token_id, -1e9]


def test_a_teacher_with_another_vocabulary_is_refused_before_any_weights_load(tiny, tmp_path):
    module = build(
        tiny(), teacher=with_tokenizer(tiny(), tmp_path / "x", lambda text, _: text.replace('"Z":', '"ZZ":'))
    )
    with pytest.raises(MMRLError, match=r"another vocabulary.*1 ids differ.*'Z' to the policy, and is 'ZZ'.*same tok"):
        fit(module, data=data())
    assert not hasattr(module, "policy")


def test_a_teachers_prompt_that_is_too_long_is_skipped_and_counted(tiny):
    samples = records(why=["Short.", "long " * 500, "Short.", "Short."])
    with pytest.warns(UserWarning, match=r"No picture.*has \d+ tokens, over its limit of 2043.*never truncated"):
        seen = distil(tiny(), samples=samples, teacher=Teacher(hint="{{ why }}"))
    assert (seen.metrics[0]["train/teacher_too_long"], seen.metrics[0]["train/teacher_share"]) == (2, 0.75)


def test_another_records_long_completion_takes_no_teacher_away(tiny):
    module = build(tiny(), teacher=Teacher(), group_size=1, min_new_tokens=5)
    own = fit(module, data=data()).rollouts[0]
    longest = max(range(len(own)), key=lambda row: len(own.prompts[row]))
    own.completion_mask[longest, 1:] = False
    lesson = Lesson(own, module.teacher, module.teacher, module.preparer.adapter, len(own.prompts[longest]) + 1)
    assert any(prompt is own.prompts[longest] for prompt in lesson.rollouts.prompts)


def test_a_crop_on_a_grounding_task(tiny):
    samples = [replace(each, answer="[1, 2, 30, 40]") for each in records(crop=[[0, 0, 40, 40]] * 4)]
    with pytest.raises(MMRLError, match=r"grounding task.*crop every box is elsewhere"):
        distil(tiny(), samples=samples, teacher=Teacher(crop=True), rewards=[BoxIoU("original", "xyxy")])
    with pytest.warns(UserWarning, match=r"asks for coordinates.*punish right answers"):
        distil(tiny(), samples=samples, teacher=Teacher(crop=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Distill needs a teacher"),
        ({"cls": GRPO, "teacher": Teacher()}, "Nothing in GRPO reads the teacher"),
        ({"teacher": "./absent"}, "The teacher: .*absent"),
        ({"teacher": Teacher(crop=True)}, "training records have none.*crop: NAME"),
        ({"teacher": Teacher(crop=True), "samples": records(crop=[[5, 5, 900, 9]] * 4)}, "What is this.*no box within"),
        ({"teacher": Teacher(num_frames=4)}, "act on videos"),
        ({"teacher": Teacher(hint="{{ soluton }}")}, "reads soluton, and no training record has"),
        ({"teacher": Teacher(hint="{{ sibling }}"), "group_size": 1}, "Raise --model.group_size"),
        ({"teacher": Teacher(processor_kwargs={"sise": 1})}, "--model.teacher.processor_kwargs"),
        ({"cls": GRPO, "teacher": Teacher(), "credit": RLCSDCredit()}, "Put {{ sibling }}"),
        ({"teacher": Teacher(), "dynamic_sampling": True}, "dynamic_sampling would act on the rewards"),
        ({"teacher": ""}, "model_name is empty"),
        ({"teacher": Teacher(), "method": SCOPE(), "use_rewards": True}, "use_rewards would have no effect"),
    ],
)
def test_what_cannot_work_is_named(tiny, options, message):
    with pytest.raises(MMRLError, match=message):
        distil(tiny(), **options)


def test_a_text_only_teacher_teaches_a_text_only_policy_and_validation_loads_none(tiny, tmp_path):
    teacher, samples = save_teacher(tiny("llama"), tmp_path), [sample("One?"), sample("Two?")]
    seen = distil(tiny("llama"), 12, samples, teacher=Teacher(teacher, hint="Go."), learning_rate=1e-2, group_size=8)
    assert seen.metrics[-1]["train/loss"] < 0.7 * seen.metrics[0]["train/loss"]
    assert make_trainer().validate(
        build(tiny("llama"), teacher="./absent"), ImageDataModule(val=samples, num_workers=0)
    )
