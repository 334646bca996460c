import re
from dataclasses import replace

import pytest

from mmrl.rewards import ExactAnswer, Format, Score, Span
from mmrl.rewards.scoring import completions_of
from mmrl.utils.decoding import decode
from tests.mmrl.rewards.helpers import record, rollouts_of, run
from tests.tiny import byte_tokenizer

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]


def formatted(completions):
    return [bool(re.fullmatch(r"<think>.*</think><answer>.*</answer>", c[0]["content"], re.S)) for c in completions]


def after(prompt, rollouts):
    return replace(rollouts, prompts=[replace(rollouts.prompts[0], text=prompt)])


@pytest.mark.parametrize("special", [[], TAGS, TAGS[:1], TAGS[1:3]])
@pytest.mark.parametrize("opening", ["", "<think>", "<think>\n"])
def test_every_reward_sees_the_tags(special, opening):
    tokenizer = byte_tokenizer([*special, "<|im_start|>"])
    texts = ["<think>" * (not opening) + "2?<|im_start|></think><answer>1</answer>", "2"]
    rollouts = after(f"Use <think>. assistant:{opening}", rollouts_of(texts, tokenizer=tokenizer))
    run([ExactAnswer(), Format(), formatted], rollouts, tokenizer)
    assert [scores.tolist() for scores in rollouts.rewards.values()] == [[1, 0]] * 3
    first = completions_of(rollouts)[0]
    assert first.prompt + first.text == f"Use <think>. assistant:{opening or '<think>'}2?</think><answer>1</answer>"


@pytest.mark.parametrize(
    ("reply", "prefill"),
    [
        ("", ""),
        ("<think></think>", ""),
        ("Let me count.\n<think>One,", "<think>One,"),
        ("<think>One.</think><answer>", "<think>One.</think><answer>"),
    ],
)
def test_only_a_tag_that_the_reply_leaves_open_joins_the_text(reply, prefill):
    rollouts = rollouts_of(["1"], [record(question="Count in <think> tags.")])
    (completion,) = completions_of(after(f"user: Count in <think> tags. assistant: {reply}", rollouts))
    assert completion.text == f"{prefill}1"


def test_only_tags_are_kept_of_the_special_tokens():
    tokenizer = byte_tokenizer(["<s>", "</s>", "<box>", "</box>", "<image>", "[THINK]", "[/THINK]"], bos_token="<s>")
    tokenizer.eos_token = "</s>"
    ids = tokenizer.encode("<s>[THINK]é[/THINK]<image><box>1</box></s>")
    assert decode(tokenizer, ids) == "[THINK]é[/THINK]<box>1</box>"


def test_spans_count_from_the_opened_tag_and_cover_special_tags():
    def spans(completion):
        start = completion.text.index("b")
        return Score(0, [Span("<think>\né", 1), Span("</think>", 2), Span((start, start + 1), 3)])

    tokenizer = byte_tokenizer([*TAGS, "<mark>"])
    rollouts, _ = run(spans, after("<think>\n", rollouts_of(["é<mark></think>ab"], tokenizer=tokenizer)), tokenizer)
    assert rollouts.token_rewards["spans"].tolist() == [[1, 1, 0, 2, 0, 3, 0]]
