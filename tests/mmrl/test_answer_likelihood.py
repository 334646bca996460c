from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from mmrl import Rollouts
from mmrl.bonuses import AnswerLikelihood
from mmrl.policy.answer_logp import cut_reasoning
from mmrl.records.episode import Episode
from mmrl.records.insert import Insert
from mmrl.records.rollouts import Sampling
from tests.helpers import doc_examples, make_policy, picture, prepare, read_jsonl, sample, write_jsonl
from tests.mmrl.scaling.launch import free_port, run_all
from tests.mmrl.talker import save_talker


@pytest.fixture(scope="module")
def policy(tiny):
    return make_policy(tiny())


def written(policy, texts, answer="42", **fields):
    ids = [torch.tensor(policy.adapter.tokenizer.encode(text)) for text in texts]
    return Rollouts(
        prompts=prepare(policy, [sample("How many?", [picture(0)], answer)]),
        group=torch.zeros(len(texts), dtype=torch.long),
        completion_ids=pad_sequence(ids, batch_first=True),
        completion_mask=pad_sequence([torch.ones_like(each, dtype=torch.bool) for each in ids], batch_first=True),
        sampling=Sampling(temperature=0.3),
        **fields,
    )


@pytest.fixture(scope="module")
def expected(tiny, policy):
    """By the model's own forward."""
    plain = make_policy(tiny(), share_prefix=False).model.eval()
    (prompt,) = written(policy, ["?"]).prompts

    def mean_logp(context, answer="42"):
        ids, count = torch.tensor(policy.adapter.tokenizer.encode(context + answer)), len(answer)
        with torch.no_grad():
            logits = plain(**policy.adapter.model_inputs(prompt, ids)).logits[0, -count - 1 : -1]
        return pytest.approx(float(logits.log_softmax(1).gather(1, ids[-count:, None]).mean()), abs=1e-4)

    return mean_logp


def test_it_is_the_references_mean_log_prob_after_the_reasoning_whatever_was_answered(policy, expected):
    endings = ["<answer>42</answer>", " It is \\boxed{7}.", ""]
    texts = [*(f"<think>Six sévens.</think>{each}" for each in endings), "Hm. <answer>1", "Hm. \\boxed{42}"]
    found = AnswerLikelihood().with_policy(written(policy, texts), policy).tolist()
    assert found == [expected("<think>Six sévens.</think><answer>")] * 3 + [expected("Hm. <answer>")] * 2
    assert found[0] != expected("Hm. <answer>")
    own = AnswerLikelihood("\nAnswer: ").with_policy(written(policy, ["Hm.\n\nAnswer: 3"]), policy)
    assert own.tolist() == [expected("Hm.\nAnswer: ")]


def test_a_token_that_reaches_into_the_answer_is_left_out(tiny, tmp_path):
    tokenizer = make_policy(save_talker(tiny(), tmp_path)).adapter.tokenizer
    for token in ("</think>0", "</think>4"):
        ids = [*tokenizer.encode("Hm"), tokenizer.convert_tokens_to_ids(token)]
        assert cut_reasoning(tokenizer, ids, "") == (ids[:2], "</think>")


def test_a_completion_without_marks_never_leads_its_group(policy, expected):
    with pytest.warns(UserWarning, match="cannot tell reasoning from answer"):
        alone = AnswerLikelihood().with_policy(written(policy, ["42", "<think>Hm"]), policy)
    assert alone.tolist() == [expected("<answer>")] * 2
    rollouts = written(policy, ["42", *(f"{letter * 3}</think>" for letter in "abcdefg")])
    found = AnswerLikelihood().with_policy(rollouts, policy)
    assert found[0] == found[1:].min() < alone[0]
    assert rollouts._tally.results() == {"train/answer_likelihood_unmarked": 1 / 8}


def test_references_that_are_lists_or_missing(policy, expected):
    def score(answer):
        return AnswerLikelihood("").with_policy(written(policy, ["</think>"], answer), policy).item()

    assert score('["ab", "42"]') == pytest.approx(max(score("ab"), score("So \\boxed{42}")), abs=1e-5)
    assert score("[1, 2]") == expected("</think>", "[1, 2]")
    with pytest.warns(UserWarning, match="it has no reference answer"):
        assert score(None) == 0
    assert AnswerLikelihood().with_policy(Rollouts.empty(Sampling(), policy.device), policy).shape == (0,)


def test_an_episode_keeps_its_earlier_turns_and_observations(policy, expected):
    (prompt,) = prepare(policy, [sample("?")])
    ids = torch.tensor(policy.adapter.tokenizer.encode("Seen."))
    seen = replace(prompt, ids=ids, vision_mask=ids < 0, positions=torch.arange(5).expand(3, -1))
    fields = {"inserts": [(Insert(9, seen),)], "episodes": [Episode(last_turn_start=9)]}
    found = AnswerLikelihood().with_policy(written(policy, ["a</think>So <answer>1"], **fields), policy)
    assert found.tolist() == [expected("a</think>Seen.So <answer>")]


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """The docs' example, on a model that writes marks."""
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(next(each for each in doc_examples("rewards.md", "yaml") if "bonuses" in each))
    write_jsonl(Path("data.jsonl"), [{"problem": "Why?", "answer": "Because"}, {"problem": "And how?"}] * 2)
    model = ["--model.model_name", save_talker(tiny(), tmp_path / "model"), "--model.max_new_tokens", 6]
    data = ["--data.train", "data.jsonl", "--data.shuffle", "false", "--data.num_workers", 0]
    return ["fit", "--config", "run.yaml", *model, *data, "--trainer.max_steps", 2, "--trainer.accelerator", "cpu"]


def test_it_trains_with_no_other_reward(command, mmrl):
    status, printed = mmrl(*command, "--data.batch_size", 2, "--model.advantage", "PerRewardAdvantage")
    assert status == 0, printed
    lines = read_jsonl(Path("runs/version_0/completions.jsonl"))[:8]
    scores = torch.tensor([line["rewards"]["answer_likelihood"] for line in lines])
    assert [line["reward"] for line in lines] == scores.tolist()
    assert [line["advantage"] for line in lines] == pytest.approx((scores - scores.mean()) / scores.std(), abs=1e-3)
    assert "Set --model.dynamic_sampling false" in mmrl(*command, "--model.dynamic_sampling", "true")[1]


@pytest.mark.long
def test_a_sharded_run_gives_the_same_though_one_rank_has_nothing_to_score(command, mmrl):
    assert mmrl(*command, "--data.batch_size", 2)[0] == 0
    sharded = ["-m", "mmrl", *command, "--data.batch_size", 1, "--trainer.strategy", "fsdp", "--trainer.devices", 2]
    statuses, printed = run_all([sharded], "log.txt", ".", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    assert statuses == [0], printed
    one, two = (read_jsonl(Path(f"runs/version_{number}/completions.jsonl")) for number in (0, 1))
    found, wanted = ([line["rewards"]["answer_likelihood"] for line in lines] for lines in (two, one))
    assert found == pytest.approx(wanted, abs=1e-3)
