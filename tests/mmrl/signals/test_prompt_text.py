"""Signals that read a completion's text, or change the prompt's."""

from dataclasses import replace

import pytest
import torch

from mmrl.signals import Models
from mmrl.signals.builtin import measure, resolve
from mmrl.signals.rubric import RubricFreeLogp
from mmrl.signals.text import PhraseMask
from mmrl.utils.errors import RecordError
from tests.helpers import clip, make_policy, picture, prepare, random_answers, sample


@pytest.fixture(scope="module")
def policy(tiny):
    return make_policy(tiny())


@pytest.mark.parametrize(
    ("phrases", "text", "marked"),
    [
        (["let me check"], "é. LET  me\ncheck it", "LET  me\ncheck"),
        (["let me check"], "outlet me check, let me checkout", ""),
        (["let me", "me check", "a a"], "let me check a a a", "let me checka a a"),
        (["let's try", "(a)"], "Let\u2019s try x(a)y", "Let\u2019s try(a)"),
        (["检查", "wait"], "我检查一下wait吧", "检查wait"),
    ],
)
def test_phrases_match_as_whole_words(policy, phrases, text, marked):
    tokenizer = policy.adapter.tokenizer
    ids = torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id])
    rollouts = random_answers([None], [[len(ids), 0]], texts=[text, ""])
    rollouts.completion_ids[0] = ids
    found = PhraseMask(phrases)(rollouts, Models(policy))
    assert tokenizer.decode(ids[found[0] == 1]) == marked
    assert found.sum() == len(marked.encode())


def signals_of(policy, samples):
    rollouts = random_answers(prepare(policy, samples), [[4, 2]] * len(samples))
    measure(resolve([RubricFreeLogp("rubric")]).values(), rollouts, Models(policy))
    return rollouts.signals


def test_cutting_the_rubric_gives_the_prompt_that_never_had_it(family):
    cases = [
        ("Which? Be brief.", " Be brief.", "Which?", {"images": [picture(0)], "videos": [clip(0)]}),
        ("Be kind. Why? Rhyme é.", ["Rhyme é.\n", "Be kind. "], "Why? ", {}),
        ("No rubric.", None, "No rubric.", {"images": [picture(1)]}),
    ]
    policy = make_policy(family)
    given = [replace(sample(text, **media), columns={"rubric": rubric}) for text, rubric, _, media in cases]
    found, never = signals_of(policy, given), signals_of(policy, [sample(text, **media) for *_, text, media in cases])
    torch.testing.assert_close(found["logp_no_rubric"], never["logp"], atol=1e-5, rtol=0)
    assert (found["logp_no_rubric"] != found["logp"]).any(dim=1).tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("rubric", "message"), [("Be brief.", "does not hold 'Be brief.'"), ([{"text": "x"}], "Make it the rubric's text")]
)
def test_a_rubric_that_is_not_in_the_prompt_names_its_record(policy, rubric, message):
    with pytest.raises(RecordError, match=f"data.jsonl:3: .*{message}"):
        signals_of(policy, [replace(sample("Why?"), columns={"rubric": rubric}, origin="data.jsonl:3")])
