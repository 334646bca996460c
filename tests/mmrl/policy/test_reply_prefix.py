import json
from dataclasses import replace

import pytest
import yaml
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, SFT
from mmrl.comparison.options import fingerprint, options_of
from mmrl.policy.loading import load_adapter
from mmrl.policy.preparer import Preparer
from mmrl.records.sample import Response
from mmrl.rewards import Completion, Format, NumberAnswer, Reward
from mmrl.rewards.runtime.completions import prompt_fields
from mmrl.teachers import Teacher
from mmrl.teachers.hints import with_hint
from mmrl.utils.errors import MMRLError
from tests.helpers import doc_examples, fit, make_module, make_trainer, picture, sample, write_jsonl
from tests.tiny.common import TEXT_TEMPLATE

EXAMPLE = doc_examples("training-reference.md", "yaml")[0]
MID_THINK = yaml.safe_load(EXAMPLE)["model"]["reply_prefix"]


@pytest.fixture(scope="module")
def preparer(tiny):
    adapter = load_adapter(tiny("llama"))

    def make(prefix, opening="", **options):
        adapter.tokenizer.chat_template = TEXT_TEMPLATE.replace("assistant:", f"assistant:{{{{ {opening!r} }}}}")
        return Preparer(adapter, None, reply_prefix=prefix, **options)

    return make


class Spy(Reward):
    def __init__(self):
        super().__init__()
        self.seen = []

    def score(self, completion):
        self.seen.append(completion)
        return sum(completion.ids) % 2


def test_it_ends_the_prompt_in_every_stage_and_rewards_see_it(tiny):
    spy, samples = Spy(), [sample("What is this?", [picture(0)]), sample("Two and two?")]
    module = make_module(GRPO, tiny(), reply_prefix=MID_THINK, rewards=[spy], max_new_tokens=3, min_new_tokens=3)
    data = ImageDataModule(samples, samples, batch_size=2, num_workers=0)
    (rollouts,) = fit(module, data=data, num_sanity_val_steps=0).rollouts
    tokenizer = module.preparer.adapter.tokenizer
    ids = tokenizer.encode(f"assistant: {MID_THINK}")
    assert [prompt.ids[-len(ids) :].tolist() for prompt in rollouts.prompts] == [ids] * 2
    assert rollouts.completion_ids.shape[1] == 3
    assert [each.text for each in spy.seen[:6]] == [MID_THINK + text for text in rollouts.texts]
    assert [(each.prefill, len(each.sample.messages)) for each in spy.seen] == [(MID_THINK, 1)] * 8
    (predicted,) = make_trainer().predict(module, data)
    assert [MID_THINK + each["completions"][0] for each in predicted] == [each.text for each in spy.seen[6:]]


@pytest.mark.parametrize(
    ("opening", "prefix", "reply", "prefill"),
    [
        ("", "Well, ", " Well, ", "Well, "),
        ("", "\nWell", "\nWell", "\nWell"),
        ("\n<think>\n", "Okay", "\n<think>\nOkay", "<think>\nOkay"),
        ("\n<think>\n", MID_THINK, f"\n{MID_THINK}", MID_THINK),
        ("\n<think>\n\n</think>\n\n", MID_THINK, f"\n{MID_THINK}", MID_THINK),
        ("\n<think></think>\n", "Okay", "\n<think></think>\nOkay", "Okay"),
    ],
)
def test_it_joins_what_the_template_opens(preparer, opening, prefix, reply, prefill):
    prepare = preparer(prefix, opening, responses="required")
    record = replace(sample("Use <think>."), responses=[Response(f"{prefill} four")])
    prompt = prepare(record, [])
    assert prompt.text.endswith(f"assistant:{reply}")
    assert prompt_fields(prompt)["prefill"] == prefill
    assert prepare.adapter.tokenizer.decode(prompt.responses[0]).removesuffix("<|end|>") == " four"


def test_the_block_that_it_closes_does_not_excuse_reasoning_that_is_cut_off(preparer):
    fields = prompt_fields(preparer(MID_THINK)(sample("?", answer="4"), []))
    assert Format("boxed").score(Completion(f"{MID_THINK}.</reason>\\boxed{{4}}", **fields)) == 1
    draft = Completion(f"{MID_THINK}. The answer is 4. Let me check", **fields)
    assert [NumberAnswer().score(replace(draft, truncated=cut)) for cut in (False, True)] == [1, 0]


def test_a_teacher_reads_it_too(tiny):
    module = make_module(GRPO, tiny(), reply_prefix=MID_THINK, teacher=Teacher(crop=True))
    record = replace(sample("What?", [picture(0, 112, 112)]), crop=[0, 0, 56, 56])
    (own,) = module.train_preparer(record, record.images).for_teachers.values()
    hinted = with_hint(own, "Look.", module.preparer.adapter)
    assert module.preparer.adapter.tokenizer.decode(hinted.ids).endswith(
        f"Look.<|end|><|im_start|>assistant: {MID_THINK}"
    )


def test_what_it_refuses(tiny, preparer):
    begun = replace(sample("?"), messages=[*sample("?").messages, {"role": "assistant", "content": []}])
    for attempt, message in [
        (lambda: GRPO(tiny(), reply_prefix="So", tools=["CropImage"]), "with tools or an environment"),
        (lambda: GRPO(tiny(), reply_prefix="<|image_pad|>").preparer, "reply_prefix holds"),
        (lambda: preparer("So")(begun, []), "record '.': it begins the reply itself"),
    ]:
        with pytest.raises(MMRLError, match=message):
            attempt()
    prepare = SFT(tiny("llama"), reply_prefix="So").train_preparer
    for response in ("Four", "Four. So there", "So "):
        with pytest.raises(MMRLError, match=r"does not go on from --model\.reply_prefix 'So'"):
            prepare(replace(sample("?"), responses=[Response(response)]), [])


@pytest.mark.parametrize("words", [[], ["--model.reply_prefix", "Answer: "], ["--model.reply_prefix", "\\boxed{"]])
def test_check_shows_it_and_tries_the_rewards_after_it(mmrl, tiny, tmp_path, words):
    (tmp_path / "run.yaml").write_text(EXAMPLE)
    file = write_jsonl(tmp_path / "data.jsonl", [{"problem": "Two and two?", "answer": "4"}])
    run = ["--config", tmp_path / "run.yaml", "--model.model_name", tiny("llama"), "--model.rewards", "[NumberAnswer]"]
    status, printed = mmrl("check", file, *run, *words, "--workers", 0)
    assert status == 0, printed
    assert f"assistant: {words[1] if words else MID_THINK}\n---" in printed
    assert "a mean of 1\n" in printed
    assert "cheat" not in printed


def test_explain_scores_the_completion_after_it(mmrl, tiny, tmp_path):
    picture(0).save(tmp_path / "0.png")

    def entropy(*words):
        files = ["--image", tmp_path / "0.png", "--out", tmp_path / "a.html", "--json", tmp_path / "a.json"]
        assert mmrl("explain", "--model", tiny(), "--prompt", "What?", *files, *words)[0] == 0
        return json.loads((tmp_path / "a.json").read_text())["signals"]["entropy"]

    after = entropy("--reply_prefix", "So", "--completion", "!?")
    assert after == pytest.approx(entropy("--completion", " So!?")[3:], abs=1e-5)


def test_runs_of_an_earlier_release_group_with_those_that_leave_the_new_options_off():
    def of(model, data):
        parts = {"model": ("mmrl.GRPO", model), "data": ("mmrl.datamodules.ImageDataModule", data)}
        return fingerprint(
            options_of({key: {"class_path": path, "init_args": own} for key, (path, own) in parts.items()})
        )

    assert of({}, {}) == of({"reply_prefix": None}, {"curriculum": None})
    assert of({"reply_prefix": "So"}, {}) != of({}, {}) != of({}, {"curriculum": {"stages": 2}})
