"""The sources that wrap another."""

import math
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from mmrl.callbacks import CompletionsLog

from mmrl import GRPO, PEPO, PPO, Distill, Teacher
from mmrl.credit import GTPOCredit, TEMPOCredit
from mmrl.distillation import OPDCredit
from mmrl.objectives import TruncatedCorrection
from mmrl.policy.policy import SIMILARITY
from mmrl.records.prompt import Medium
from mmrl.records.rollouts import Sampling
from mmrl.rewards import Reward
from mmrl.samplers import NativeSampler
from mmrl.samplers.lookahead import Forking, Tree, grow_trees
from mmrl.samplers.mixture import Guide, MixedBatch, mixed
from mmrl.samplers.vllm.base import is_installed
from mmrl.signals import ShuffledFrames
from mmrl.sources import LATR, MENTOR, NoisyRollout, Replay, ReSum, SampleAhead, SolutionHints, Source
from mmrl.sources.memory import ids_of
from mmrl.sources.noisy import DiffusionNoise
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.utils.errors import ConfigError
from tests.helpers import (
    Checksum,
    bare_prompt,
    bare_rollouts,
    doc_commands,
    doc_examples,
    fit,
    fit_on_video,
    make_module,
    make_policy,
    prepare,
    random_answers,
    read_jsonl,
    relative_error,
)
from tests.mmrl.teachers.models import data, records, rows_of, save_teacher

pytestmark = pytest.mark.usefixtures("loaded_once")

SOLUTION = "First look, and then count them all. The answer is 1."
WORKED = records(solution=[SOLUTION, SOLUTION, None, "1"])
WIDE = {"min_probability": 0, "max_gap": 1, "windows": [2], "max_tokens": 3}  # a random model is sure of nothing


class Scripted(Reward):
    """By step: every completion's score, or None for a checksum's. Stored completions keep theirs."""

    def __init__(self, *by_step):
        super().__init__()
        self.by_step, self.known, self.calls = by_step, {}, 0

    def score(self, completion):
        self.calls += 1
        score = self.by_step[min(completion.step, len(self.by_step) - 1)]
        return self.known.setdefault(tuple(completion.ids), sum(completion.ids) % 2 if score is None else score)


def train(model, source, steps=1, method=GRPO, samples=WORKED, fitting=None, **options):
    module = make_module(method, model, source=source, **{"group_size": 4, **options})
    return fit(module, steps, data(samples), **fitting or {})


def rows(rollouts, kind):
    return [row for row, own in enumerate(rollouts.kinds) if own == kind]


@pytest.fixture(scope="module")
def teacher(tiny, tmp_path_factory):
    return save_teacher(tiny(), tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def plain(tiny):
    return train(tiny(), None, 2)


OFF = {
    "no share": lambda teacher: NoisyRollout(share=0),
    "no noise": lambda teacher: NoisyRollout(level=0),
    "hints": lambda teacher: SolutionHints(most=0),
    "replay": lambda teacher: Replay(count=0, reflect_below=0),
    "ReSum": lambda teacher: ReSum(continuations=0, bonus=0),
    "LATR": lambda teacher: LATR(shares={0: 0}),
    "MENTOR": lambda teacher: MENTOR(teacher, weight=0),
    "ahead": lambda teacher: SampleAhead(staleness=0),
}


@pytest.mark.parametrize("name", OFF)
def test_at_strength_0_a_strategy_gives_the_plain_ids_and_gradient(tiny, teacher, plain, name):
    seen = train(tiny(), OFF[name](teacher), 2)
    for step in (0, 1):
        assert torch.equal(seen.rollouts[step].completion_ids, plain.rollouts[step].completion_ids)
        assert torch.equal(seen.gradients[step], plain.gradients[step])


def everything(teacher):
    parts = LATR(SolutionHints(NoisyRollout(share=0.25), share=0.3), {0: 0.25}, **WIDE)
    return Replay(MENTOR(teacher, parts, count=2), reflect_below=1)


def test_they_wrap_one_another_and_every_row_has_the_policys_log_probs_and_signals(tiny, teacher):
    options = {"rewards": [Scripted(None, 0)], "learning_rate": 0, "correction": TruncatedCorrection(1)}
    seen = train(tiny(), everything(teacher), 2, PEPO, group_size=5, **options)
    rollouts, metrics = seen.rollouts[1], seen.metrics[1]
    kinds = ["", "noisy", "hinted", "tree", "guided", "replayed", "reflection"]
    assert sorted(set(rollouts.kinds)) == sorted(kinds)
    assert rollouts.rescored.tolist() == [kind not in ("", "reflection") for kind in rollouts.kinds]
    expected = make_policy(tiny(), share_prefix=False).measure(rollouts, ["entropy", SIMILARITY])
    for found in (rollouts.sampler_logp, rollouts.old_logp, rollouts.signals["logp"]):
        torch.testing.assert_close(found, expected.logp, atol=1e-4, rtol=0)
    for name, values in expected.signals.items():
        torch.testing.assert_close(rollouts.signals[name], values, atol=1e-4, rtol=0)
    assert metrics["train/entropy"] == pytest.approx(float(expected.signals["entropy"].sum() / rollouts.lengths.sum()))
    assert metrics["train/sampler_gap"] < 1e-5
    for kind in kinds:
        name = f"train/source/{kind or 'plain'}"
        assert metrics[f"{name}/completions"] == len(rows(rollouts, kind))
        assert metrics[f"{name}/reward"] == pytest.approx(float(rollouts.reward[rows(rollouts, kind)].mean()))


def test_a_resumed_run_has_the_memory_and_the_threshold_of_an_unbroken_one(tiny, teacher, tmp_path):
    def run(steps, **fitting):
        rewards = [type("Late", (Checksum,), {"score": lambda _, c: sum(c.ids) % 2 * (c.step != 1)})()]
        return train(tiny(), everything(teacher), steps, rewards=rewards, group_size=5, fitting=fitting)

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = run(2, callbacks=[saving], enable_checkpointing=True)
    resumed = run(2, ckpt_path=tmp_path / "step=1.ckpt")
    assert {"replayed", "reflection", "guided"} <= set(resumed.rollouts[0].kinds)
    assert torch.equal(resumed.rollouts[0].completion_ids, whole.rollouts[1].completion_ids)
    assert torch.equal(resumed.gradients[0], whole.gradients[1])


@pytest.mark.parametrize(
    ("method", "source", "options", "message"),
    [
        (GRPO, NoisyRollout(), {"tools": ["CropImage"]}, "NoisyRollout works on completions of one turn"),
        (GRPO, Replay(SampleAhead()), {}, "SampleAhead needs a sampler on other GPUs"),
        (GRPO, LATR(), {"share_prefix": False}, "LATR forks the KV cache"),
        (GRPO, SolutionHints(column="steps"), {}, "worked solution, and the training records have none"),
        (GRPO, ReSum(), {"dynamic_sampling": True}, "ReSum learns from groups whose accuracies tie"),
        (GRPO, ReSum(), {"credit": GTPOCredit()}, "would discard the advantages that ReSum sets"),
        (GRPO, ReSum(), {"credit": TEMPOCredit()}, "compares the rewards in its own way"),
        (GRPO, NoisyRollout(view=ShuffledFrames()), {}, "NoisyRollout acts on videos alone"),
        (PPO, NoisyRollout(), {"group_size": 1}, "a group has one completion"),
        (Distill, Replay(), {"teacher": Teacher(), "rewards": None}, "must know which completions are correct"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_rejected(tiny, method, source, options, message):
    with pytest.raises(ConfigError, match=message):
        train(tiny(), source, method=method, **options)


def test_without_vllm_its_sampler_branches_natively(tiny):
    if is_installed():
        pytest.skip("vLLM is installed")
    assert "hinted" in train(tiny(), SolutionHints(), sampler="vllm").rollouts[0].kinds


def test_a_strategy_keeps_its_hooks_within_a_users_source(tiny, tmp_path):
    class Own(Source):
        def __init__(self):
            self.inner = Replay(NoisyRollout(share=0.01))

        def __call__(self, prompts, draw):
            return self.inner(prompts, draw)

    fitting = {"callbacks": [CompletionsLog()], "default_root_dir": tmp_path}
    train(tiny(), source := Own(), fitting=fitting)
    assert len(source.inner.state_dict()["records"]) == 4
    assert [line.get("kind") for line in read_jsonl(tmp_path / "completions.jsonl")][:4] == [None] * 3 + ["noisy"]


def test_a_reward_that_reads_its_batch_ends_with_the_whole_rollout(tiny):
    class Count(Reward):
        def __call__(self, completions):
            return [len(completions)] * len(completions)

    assert train(tiny(), SolutionHints(), rewards=[Count()]).rollouts[0].reward.tolist() == [16] * 16


def test_the_commands_and_the_config_of_the_docs(project, mmrl, tiny):
    (project / "explore.yaml").write_text(doc_examples("sources.md", "yaml")[0])
    for words in doc_commands("sources.md"):
        status, printed = mmrl(*words, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0)
        assert status == 0, printed
    assert "train/source/noisy/reward" in (project / "runs/version_1/metrics.csv").read_text()


# NoisyRollout


def test_level_500_scales_by_0_863_and_adds_noise_of_0_505():
    kept = DiffusionNoise(500).kept
    assert (math.sqrt(kept), math.sqrt(1 - kept)) == pytest.approx((0.863, 0.505), abs=1e-3)
    grey = replace(bare_prompt(), media=[Medium.of(torch.full((1, 3, 200, 200), 148, dtype=torch.uint8))])
    (noisy,) = DiffusionNoise(500).prompt_of(grey, 0).media
    quartiles = (noisy.pixels / 255).quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert quartiles.tolist() == pytest.approx([0.863 * 148 / 255 + z * 0.505 for z in (-0.6745, 0, 0.6745)], abs=0.01)
    assert noisy.transient
    assert [NoisyRollout().level_at(step, 60) for step in (0, 40, 42, 59)] == [499, 250, 134, 0]


def test_given_the_ids_the_loss_does_not_depend_on_the_noise(tiny, plain):
    seen = train(tiny(), NoisyRollout())
    noisy = seen.rollouts[0]
    assert noisy.kinds == [*["", "", "noisy", "noisy"], *[""] * 4, *["", "", "noisy", "noisy"] * 2]
    same = (noisy.completion_ids == plain.rollouts[0].completion_ids).all(dim=1)
    assert same.tolist() == [not kind for kind in noisy.kinds]  # so the text-only prompt is as it was

    class Given(Source):
        def __call__(self, prompts, draw):
            found = random_answers(list(prompts), [[1] * 4] * 4, sampling=draw.sampling)
            own = {name: getattr(noisy, name) for name in ("completion_ids", "completion_mask", "texts")}
            return type(found)(prompts=found.prompts, group=found.group, sampling=draw.sampling, **own)

    assert relative_error(seen.gradients[0], train(tiny(), Given()).gradients[0]) < 1e-5


def test_another_view_stands_in_where_it_changes_something(tiny):
    module = make_module(GRPO, tiny(), source=NoisyRollout(view=ShuffledFrames()), group_size=2)
    assert fit_on_video(module).rollouts[0].kinds == ["", "noisy", "", ""] * 2


def test_noise_needs_a_run_of_a_set_length(tiny):
    with pytest.raises(ConfigError, match="NoisyRollout must know the length of the run"):
        train(tiny(), NoisyRollout(), -1, fitting={"max_epochs": -1})


# Hints


@pytest.mark.parametrize(
    ("score", "most", "hint"),
    [(0, 0.2, " First look"), (0.5, 0.2, " First"), (1, 0.2, ""), (0, 1, f" {SOLUTION[:41]}")],
)
def test_the_hint_grows_with_the_difficulty_and_ends_before_the_answer(tiny, score, most, hint):
    reward = Scripted(score)
    rollouts = train(tiny(), SolutionHints(most=most, noise=0), rewards=[reward], max_new_tokens=44).rollouts[0]
    assert rollouts.kinds == ["", "", "hinted", "hinted"] * 2 + [""] * 8  # the last two records have no working
    assert reward.calls == 16
    tokenizer = make_policy(tiny()).adapter.tokenizer
    for row, _, ids in rows_of(rollouts):
        given = ids[~rollouts.sampled[row, : len(ids)]]
        assert tokenizer.decode(given) == (hint if rollouts.kinds[row] else "")
        assert len(given) < len(ids) <= 44


def test_a_hint_is_not_trained_in_a_row_with_a_negative_advantage(tiny):
    rollouts = train(tiny(), SolutionHints(least=0.06, most=0.06), group_size=6).rollouts[0]
    hinted = rows(rollouts, "hinted")
    signs = rollouts.advantage[hinted].sign().tolist()
    assert {-1, 1} <= set(signs)
    for row, sign in zip(hinted, signs, strict=True):
        assert not rollouts.sampled[row, 0]
        assert torch.equal(rollouts.loss_mask[row], (rollouts.sampled if sign < 0 else rollouts.completion_mask)[row])


def test_a_solution_that_cannot_be_a_reply_is_named_and_gives_no_hint(tiny):
    with pytest.warns(UserWarning, match=r"No hints for record 'What is this\?': its response holds"):
        seen = train(tiny(), SolutionHints(), samples=records(solution=["See <|image_pad|>. So 1", SOLUTION, 1, 1]))
    assert seen.rollouts[0].kinds[:8] == [""] * 6 + ["hinted"] * 2


# Replay


def test_a_failure_that_had_a_hint_is_neither_replayed_nor_counted(terse):
    source = Replay(SolutionHints(least=0.05, most=0.05), count=9)
    first = train(terse, source, rewards=[Scripted(0)], max_new_tokens=20).rollouts[0]
    assert not first.truncated[rows(first, "hinted")].all()
    _, _, wrong, _, judged = source.state_dict()["records"][0]
    assert ([ids_of(each) for each in wrong], judged) == ([ids.tolist() for _, _, ids in rows_of(first)][:2], 2)


@pytest.mark.parametrize("later", [0, 1])
def test_a_tied_group_gains_completions_of_the_other_kind(tiny, plain, later):
    seen = train(tiny(), Replay(count=1, reflect_below=0), 2, rewards=[Scripted(None, later)])
    first, second = seen.rollouts
    assert torch.equal(first.completion_ids, plain.rollouts[0].completion_ids)  # the memory was empty
    assert rows(second, "replayed")
    for index, own in second.groups().items():
        stored = [
            row for row in first.groups()[index] if first.reward[row] != later and not first.truncated[row] * later
        ]
        assert len(own) == 4 + bool(stored)
        if stored:
            assert torch.equal(second.completion_ids[own[-1]], first.completion_ids[stored[-1]])
            assert second.advantage[own].sign().tolist() == [2 * later - 1] * 4 + [1 - 2 * later]
            assert second.version[own].tolist() == [1] * 4 + [0]


def test_a_record_that_is_seldom_solved_gets_a_second_prompt_with_a_failure(terse):
    options = {"rewards": [Scripted(0)], "credit": OPDCredit(), "teacher": terse}
    first, second = train(terse, Replay(reflection="Fix: {attempt}"), 2, **options).rollouts
    assert (len(first.prompts), second.kinds) == (4, ([""] * 4 + ["reflection"] * 4) * 4)
    for index, (own, longer) in enumerate(zip(second.prompts[::2], second.prompts[1::2], strict=True)):
        attempts = {first.texts[row].strip() for row in first.groups()[index]}
        assert longer.sample.question.partition("\n\nFix:")[2].strip() in attempts
        assert longer.media == own.media
        assert [each.text for each in longer.for_teachers.values()] == [longer.text]
    assert not second.rescored.any()


def test_replay_warns_of_one_epoch_and_of_a_full_memory(tiny):
    with pytest.warns(UserWarning, match="one epoch|is full") as caught:
        train(tiny(), source := Replay(capacity=3))
    assert sum("Replay" in str(each.message) for each in caught) == 2
    assert len(source.state_dict()["records"]) == 3


# ReSum


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["", "", *["after_phrase"] * 4], [2.235, -0.447]),
        # The weights are 1, 1, 2, 2, 1, 1, so the mean is 1/8 and the variance 7/64.
        (["summarising", "", *["before_summary"] * 2, *["after_phrase"] * 2], [2.645 + 0.3, -0.378]),
    ],
)
def test_resums_advantages(kinds, expected):
    rollouts = bare_rollouts(torch.ones(6, 1), kinds=kinds, reward=torch.tensor([1.0, 0, 0, 0, 0, 0]))
    ReSum().after_advantages(rollouts, None)
    assert rollouts.advantage[:2].tolist() == pytest.approx(expected, abs=1e-3)


def test_resum_cuts_before_a_phrase_or_at_the_half_and_trains_no_continuation(tiny):
    texts = ["Some words. To sum up, it is six.", "No such phrase in this.", "Words. To sum up", "Too short"]
    started = []

    class Talker(NativeSampler):
        def __call__(self, policy, prompts, sampling, signals=()):
            ids = [torch.tensor(policy.adapter.tokenizer.encode(text)) for text in texts]
            found = random_answers(list(prompts), [list(map(len, ids))], sampling=sampling, texts=texts)
            found.completion_ids[found.completion_mask] = torch.cat(ids)
            return found

        def branch(self, policy, branches, sampling):
            started.extend(policy.adapter.tokenizer.decode(each.start) for each in branches)
            return NativeSampler().branch(policy, branches, sampling)

    source = ReSum(phrases=["to SUM up"], min_tokens_after=12, max_tokens=3)
    seen = train(tiny(), source, samples=WORKED[:1], sampler=Talker(), max_new_tokens=40)
    assert started == ["Some words. ", "No such phr to SUM up", "Words. T to SUM up"]
    assert (seen.rollouts[0].texts, seen.rollouts[0].kinds) == (texts, ["summarising", "", "", ""])
    assert seen.metrics[0]["train/summary_share"] == pytest.approx(1 / 3)
    assert seen.metrics[0]["train/source/after_phrase/completions"] == 4


# LATR

SURE = (0.9, 0.05)


def grown(size, steps, script, is_maths=lambda token: False):
    """``script`` gives a slot's two tokens and their probabilities at a step."""
    tree = Tree(size, Forking(0.25, 0.15, [20, 30, 50], 0.4, [0], is_maths))
    for step in range(steps):
        tree.grow([script(step, slot) for slot in range(size)])
    return tree


@pytest.mark.parametrize(
    ("first", "branches"), [((0.45, 0.40), [[1], [2]]), ((0.70, 0.26), [[1]]), ((0.3, 0.2), [[1]])]
)
def test_two_close_tokens_fork(first, branches):
    assert grown(4, 1, lambda step, slot: ((1, 2), first)).branches == branches


def test_a_fork_that_repeats_its_parent_is_gone_at_20_tokens_with_its_descendants():
    def script(step, slot):
        return (10 + step + 100 * (slot == 2), 2), (0.45, 0.4) if (step, slot) in [(0, 0), (15, 1)] else SURE

    assert [len(grown(3, steps, script).branches) for steps in (19, 20)] == [3, 1]
    assert len(grown(3, 20, script, is_maths=lambda token: token == 10).branches) == 3


def test_a_tree_is_done_once_it_is_full_and_checked_or_has_ended():
    def script(step, slot):
        return (10 + step + 100 * slot, 2), (0.45, 0.4)

    assert [grown(2, steps, script).done for steps in (49, 50)] == [False, True]
    assert len(grown(2, 50, script).branches) == 2
    assert grown(2, 1, lambda step, slot: ((0, 2), SURE)).done


def test_a_real_tree_is_greedy_but_at_its_forks_whatever_else_is_in_the_batch(tiny):
    policy = make_policy(tiny())
    prompts, sampling = prepare(policy, WORKED), Sampling(4, 0.2, 9)
    forking = Forking(0.1, 0.3, [3], 0.4, [], lambda token: False)
    trees = [tree.branches for tree in grow_trees(policy, prompts, sampling, forking)]
    assert trees == [grow_trees(policy, [prompt], sampling, forking)[0].branches for prompt in prompts]
    assert len({len(tree[0]) for tree in trees}) > 1  # so groups stopped on the way
    ranks = []
    for prompt, tree in zip(prompts, trees, strict=True):
        found = random_answers([prompt], [list(map(len, tree))], sampling=sampling)
        found.completion_ids[found.completion_mask] = torch.tensor([token for ids in tree for token in ids])
        logp = policy.distribution(policy.states(found)[0], torch.tensor([True]), 0.2)
        ranks += (logp > logp.gather(1, found.completion_ids[found.completion_mask][:, None])).sum(dim=1).tolist()
    assert set(ranks) == {0, 1}
    assert sum(map(len, trees)) > 8


@pytest.mark.parametrize("options", [WIDE, {"max_tokens": 2}], ids=["forks", "no fork"])
def test_there_are_always_g_rows_and_the_trees_share_falls(tiny, options):
    first, second = train(tiny(), LATR(shares={0: 1, 1: 0.5}, **options), 2).rollouts
    assert (first.kinds, second.kinds) == (["tree"] * 16, ["", "", "tree", "tree"] * 4)
    assert len(first.completion_ids[:4].unique(dim=0)) == 4
    assert len(first.completion_ids[:4, :2].unique(dim=0)) == (4 if options is WIDE else 1)


# MENTOR


def test_the_teachers_weight_is_the_entropy_over_the_threshold():
    policy, teacher = torch.tensor([[0.5, 0.5], [1, 1e-30]]).log(), torch.tensor([[0.9, 0.1]] * 2).log()
    torch.testing.assert_close(mixed(policy, teacher, 4 * math.log(2)).exp(), torch.tensor([[0.6, 0.4], [1, 0]]))
    torch.testing.assert_close(mixed(policy, teacher, 0.1)[0], teacher[0])


def test_at_full_weight_the_mixture_is_the_teacher_which_may_be_the_policy(terse, tmp_path):
    policy, other = make_policy(terse), make_policy(save_teacher(terse, tmp_path))
    prompts, sampling, sampler = prepare(policy, WORKED), Sampling(3, 0.7, 8, 2), NativeSampler()
    other.vocabulary = policy.vocabulary
    for prompt in prompts:
        prompt.for_teachers["own"] = prompt
    found = []
    for model in (policy, other):
        with torch.no_grad():
            ids = MixedBatch(policy, prompts, sampling, sampler._choose, Guide(model, "own", lambda x: x), 1e-3).run()
        found.append(expected := sampler(model, prompts, sampling).completion_ids)
        assert torch.equal(ids["ids"][:, : expected.shape[1]], expected)
    assert not torch.equal(found[0][:, :3], found[1][:, :3])


def test_guided_rows_move_no_plain_advantage_and_have_none_below_0(tiny, teacher, plain):
    source = MENTOR(teacher, count=3, steps=2)
    first, second, last = train(tiny(), source, 3).rollouts
    assert torch.equal(first.advantage[rows(first, "")], plain.rollouts[0].advantage)
    for rollouts, weight in ((first, 1), (second, 0.5)):
        reward, advantage = rollouts.reward.view(4, 7), rollouts.advantage.view(4, 7)
        lead = reward[:, 4:] - reward[:, :4].mean(dim=1, keepdim=True)
        assert lead.min() < 0 < lead.max()
        torch.testing.assert_close(advantage[:, 4:], weight * lead.clamp(min=0))
    assert last.kinds == [""] * 16
    entropies = last.signals["entropy"][last.completion_mask]
    assert (entropies <= source.state_dict()["full_at"]).float().mean() == pytest.approx(0.95, abs=0.02)
    assert not any(name.startswith("mentor") for name in first.signals)  # the teacher scored nothing


def test_dynamic_sampling_drops_a_group_in_which_only_guided_failures_differ():
    roles = {"counted": torch.tensor([True, True, False] * 2), "advantage": torch.tensor([0, 0, 0, 0, 0, 1.0])}
    accuracy, group = torch.tensor([1.0, 1, 0, 0, 0, 1]), torch.tensor([0, 0, 0, 1, 1, 1])
    rollouts = bare_rollouts(torch.ones(6, 1), accuracy=accuracy, group=group, **roles)
    assert GroupPool(2).candidates(rollouts).group.tolist() == [1] * 3
