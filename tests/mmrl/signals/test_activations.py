"""Signals from attention and hidden states, against transformers' own outputs and the formulas written the long way."""

import math
from dataclasses import replace

import pytest
import torch

from mmrl.policy import activations as inside
from mmrl.policy.activations import Attention
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.scaling.ranks import Ranks
from mmrl.signals import Models
from mmrl.signals.attention import AttentionEntropy, spread
from mmrl.signals.builtin import measure, resolve
from mmrl.signals.discriminant import DiscriminantWeight
from mmrl.signals.flow import AttentionFlow, throughput
from mmrl.signals.hidden_reward import HiddenReward, influence
from mmrl.signals.rank import RANK_SIGNALS, RankMeasure, effective_rank, rank_measures
from tests.helpers import make_policy, mixed_samples, prepare, random_answers, video_samples
from tests.mmrl.policy.oracle import Oracle
from tests.tiny import FAMILIES

# One token is one byte. The completions of a group are not all next to each other.
TEXTS = ["so \\boxed{42}.", "x", "no final answer", "<answer>7</answer>", "", "a \\boxed{b}", "\\boxed{c} d", "wrong"]
GROUP = [0, 0, 1, 0, 0, 1, 2, 3]
FINAL = {0: [10, 11], 3: [8], 5: [9], 6: [7]}
OF_HIDDEN = [DiscriminantWeight(2, 0.5, 1.5), HiddenReward(), *map(RankMeasure, RANK_SIGNALS)]
OF_ATTENTION = [AttentionEntropy(), AttentionFlow()]


def measured(policy, signals, samples=None):
    rollouts = random_answers(
        prepare(policy, samples or mixed_samples()),
        [[len(text) for text in TEXTS]],
        texts=TEXTS,
        sampling=Sampling(temperature=0.7, min_new_tokens=2),
        advantage=torch.tensor([1.5, -0.5, -1, 0.5, -1, 1, 0, -0.2]),
        correct=torch.tensor([1, 0, 0, 1, 1, 1, 1, 0]).bool(),
    )
    rollouts.group = torch.tensor(GROUP)
    for row, text in enumerate(TEXTS):
        rollouts.completion_ids[row, : len(text)] = torch.tensor(policy.adapter.tokenizer.encode(text))
    measure(resolve(signals).values(), rollouts, Models(policy))
    return rollouts


def answers_of(rollouts):
    for row, length in enumerate(rollouts.lengths.tolist()):
        if length:
            yield row, rollouts.prompts[GROUP[row]], rollouts.completion_ids[row, :length]


def assert_rows(rollouts, name, rows, atol=1e-4):
    expected = torch.zeros_like(rollouts.old_logp)
    for row, values in rows.items():
        expected[row, : len(TEXTS[row])] = values
    assert expected.any()
    torch.testing.assert_close(rollouts.signals[name], expected, atol=atol, rtol=1e-3)


def flow_the_long_way(attention, prompt_length, sinks):
    edges = attention.double().T.triu(1)
    edges[sinks] = 0
    reach, flow = torch.zeros(2, len(edges), dtype=torch.float64)
    for i in reversed(range(len(edges))):
        reach[i] = 1 if i in sinks else edges[i] @ reach
    edges = (edges * reach / reach[:, None]).nan_to_num(0)
    for k in range(len(edges)):
        flow[k] = (k < prompt_length) / prompt_length + flow @ edges[:, k]
    return (flow + flow * edges.sum(dim=1))[prompt_length:]


@pytest.mark.parametrize("budget", [1, 4096])
def test_attention_signals_equal_those_from_the_models_own_maps(family, budget, monkeypatch):
    monkeypatch.setattr(inside, "BLOCK_SCORES", 2500)  # a few rows
    policy = make_policy(family, micro_batch_tokens=budget)
    rollouts = measured(policy, OF_ATTENTION, video_samples())
    plain = make_policy(family, share_prefix=False)
    plain.model.eval().get_decoder().set_attn_implementation("eager")
    entropies, flows = {}, {}
    for row, prompt, answer in answers_of(rollouts):
        with torch.no_grad():
            output = plain.model(**plain.adapter.model_inputs(prompt, answer), output_attentions=True, use_cache=False)
        middle, start = output.attentions[1][0].mean(dim=0), len(prompt)
        entropies[row] = (
            torch.special.entr(middle[start - 1 : -1]).sum(dim=1) / (start + torch.arange(len(answer))).log()
        )
        if row in FINAL:
            flows[row] = flow_the_long_way(middle, start, [start + place for place in FINAL[row]])
            assert rollouts.signals["attention_flow"][row, FINAL[row]].sum() == pytest.approx(1, abs=1e-4)
    assert_rows(rollouts, "attention_entropy", entropies, atol=1e-5)
    assert_rows(rollouts, "attention_flow", flows, atol=1e-6)


def delta_the_long_way(vectors, advantage, refinements):
    sides = [advantage > 0, advantage < 0]

    def centres(weights):
        return [(weights[side, None] * vectors[side]).sum(dim=0) / weights[side].sum() for side in sides]

    def margins(good, bad):
        return advantage.sign() * ((vectors - bad).square().sum(dim=1) - (vectors - good).square().sum(dim=1))

    def spreads(margin):
        return torch.where(sides[0], *(margin[side].std(correction=0) for side in sides))

    both = centres(advantage.abs())
    scale = spreads(margins(*both))
    for _ in range(refinements):
        margin = margins(*both)
        both, scale = centres(advantage.abs() * (margin / scale).sigmoid()), spreads(margin)
    return (margins(*both) / scale).sigmoid() * (advantage != 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in FAMILIES),
        ("qwen3_vl", {"micro_batch_tokens": 1}),
        ("qwen2_5_vl", {"share_prefix": False}),
        ("llava", {}),
    ],
    ids=str,
)
def test_hidden_state_signals_equal_those_from_the_models_own_states(tiny, kind, options):
    policy, oracle = make_policy(tiny(kind), **options), Oracle(tiny(kind))
    rollouts = measured(policy, OF_HIDDEN)
    hidden, errors, vectors, ranks = {}, {}, {}, {}
    for row, prompt, answer in answers_of(rollouts):
        output = oracle.forward(oracle.inputs(prompt.sample), answer)
        logits = (output.logits[0, -len(answer) - 1 : -1] / 0.7).index_fill(1, policy.vocabulary.banned_ids, -math.inf)
        logits[:2, policy.vocabulary.eos_ids] = -math.inf
        hidden[row] = output.hidden_states[-1][0, -len(answer) - 1 : -1]
        errors[row] = torch.nn.functional.one_hot(answer, logits.shape[1]) - logits.softmax(dim=1)
        vectors[row] = errors[row].gather(1, answer[:, None]) * hidden[row]
        own = output.hidden_states[-1][0, -len(answer) :].double()
        values = torch.linalg.svdvals(own - own.mean(dim=0))
        ranks[row] = torch.special.entr(values / values.sum()).sum().exp() if len(own) > 1 else 0
    assert_rows(rollouts, "effective_rank", ranks)

    scores = {}
    for row in hidden:
        peers = rollouts.group == GROUP[row]
        ids = rollouts.completion_ids[peers][rollouts.completion_mask[peers]].unique()
        right = [other for other in hidden if peers[other] and rollouts.correct[other]]
        pairs = [(errors[row][:, ids] @ errors[o][:, ids].T) * (hidden[row] @ hidden[o].T) for o in right]
        scores[row] = sum(each.mean(dim=1) for each in pairs) * (1 if rollouts.correct[row] else -1)
    assert_rows(rollouts, "hidden_reward", scores)

    mask = rollouts.completion_mask
    weights = 0.5 + delta_the_long_way(torch.cat(list(vectors.values())), rollouts.token_advantage[mask], 2)
    torch.testing.assert_close(rollouts.signals["discriminant_weight"][mask], weights / weights.mean())


def test_the_three_rank_measures_share_one_pass(tiny):
    policy, passes = make_policy(tiny()), []
    policy.model.get_decoder().register_forward_hook(lambda *_: passes.append(1))
    assert set(measured(policy, map(RankMeasure, RANK_SIGNALS)).signals) == set(RANK_SIGNALS)
    assert len(passes) == 1


def test_a_rank_without_completions_and_a_rollout_with_one_side(tiny):
    policy, nothing = make_policy(tiny()), Rollouts.empty(Sampling(), torch.device("cpu"))
    measure(resolve([*OF_HIDDEN, *OF_ATTENTION]).values(), nothing, Models(policy))
    assert {values.shape for values in nothing.signals.values()} == {(0, 1)}
    rollouts = measured(policy, ["logp"])
    rollouts.set_advantage(rollouts.advantage.clamp(min=0))
    assert torch.equal(OF_HIDDEN[0](rollouts, Models(policy)), rollouts.completion_mask.float())


def test_mixed_precision_leaves_the_signals_in_float32(tiny):
    policy = make_policy(tiny())
    exact = measured(policy, [*OF_HIDDEN, *OF_ATTENTION]).signals
    with torch.autocast("cpu", torch.bfloat16):
        rollouts = measured(policy, [*OF_HIDDEN, *OF_ATTENTION])
    torch.testing.assert_close(rollouts.signals, exact, atol=0.1, rtol=0.1)
    assert rollouts.signals["attention_flow"][0, FINAL[0]].sum() == pytest.approx(1, abs=1e-5)


def even(queries, keys):
    """Attention that is the same on every visible key."""
    return Attention([torch.zeros(queries, 2, 1)], [[torch.zeros(keys, 1, 1)]], 1.0)


def test_attention_is_the_mean_over_heads_and_layers_before_its_entropy_is_taken():
    assert spread(even(3, 3)).tolist() == pytest.approx([0, 1, 1])
    keys = [torch.tensor([math.log(3), 0]).view(2, 1, 1)]
    opposed = Attention([torch.tensor([1.0, -1]).view(1, 2, 1)], [keys], 1.0)
    assert spread(opposed).tolist() == pytest.approx([1])
    two_layers = replace(opposed, queries=[torch.ones(1, 2, 1), torch.zeros(1, 2, 1)], keys=[keys, keys])
    torch.testing.assert_close(next(two_layers.blocks()), torch.tensor([[0.625, 0.375]]))


def test_no_block_of_a_long_prompts_map_is_over_the_bound(monkeypatch):
    monkeypatch.setattr(inside, "BLOCK_SCORES", 6000)
    shapes = [block.shape for block in even(300, 300).blocks()]
    assert shapes == [(10, stop) for stop in range(10, 301, 10)]


def test_the_flow_by_hand():
    # The reach is 1/2, 1/3, 1 and 0. So a third of the flow goes by way of the middle token, in and out.
    (found,) = throughput(even(1, 1), [even(3, 4)], [torch.tensor([False, True, False])])
    assert found.tolist() == pytest.approx([2 / 3, 1, 0])


@pytest.mark.parametrize(
    ("pattern", "text", "final"),
    [
        (None, "\\boxed{1} or \\boxed{\\frac{1}{2}} then", ["\\frac{1}{2}"]),
        (None, "<think>\\boxed{1}</think><answer>B</answer> \\boxed{2}", ["B"]),
        (None, "<answer>It is \\boxed{3}.</answer> \\boxed{4}", ["3"]),
        (None, "<think>\\boxed{1}</think> no", []),
        (None, "\\boxed{1", []),
        (r"Answer: (\w+)", "Answer: A, no, Answer: C.", ["C"]),
        (r"\d+", "1 and 23 apples", ["23"]),
    ],
)
def test_where_the_final_answer_is(pattern, text, final):
    assert [text[start:end] for start, end in AttentionFlow(pattern).span(text)] == final


def test_deltas_scores_by_hand_and_with_every_advantage_negated():
    vectors, advantage = torch.tensor([[1.0], [3], [-1], [-3]]), torch.tensor([1.0, 1, -1, -1])
    # The centres are 2 and -2, the margins 8 and 24, and their spread 8.
    first = torch.tensor([1.0, 3, 1, 3]).sigmoid()
    centre = (first[0] + 3 * first[1]) / (first[0] + first[1])
    for refinements, expected in enumerate([first, (4 * centre * vectors[:, 0].abs() / 8).sigmoid()]):
        torch.testing.assert_close(DiscriminantWeight(refinements, 0, 1).scores(vectors, advantage, Ranks()), expected)
    stream = torch.Generator().manual_seed(0)
    vectors, advantage = torch.randn(30, 5, generator=stream), torch.randn(30, generator=stream)
    torch.testing.assert_close(*(OF_HIDDEN[0].scores(vectors, sign * advantage, Ranks()) for sign in (1, -1)))


def test_the_hidden_reward_by_hand():
    errors = [torch.tensor([[0.5, -0.5], [0, 1]]), torch.tensor([[1.0, 0]])]
    found = influence(errors, [torch.tensor([[2.0], [1]]), torch.tensor([[4.0]])], [True, False])
    assert [each.tolist() for each in found] == [[0.5, 0], [-2]]  # M is [0.5, 0]


def test_effective_rank_by_hand():
    assert effective_rank(torch.arange(9.0)[:, None] * torch.tensor([1.0, 2, 3]) + 5) == pytest.approx(1, abs=1e-5)
    cross = torch.tensor([[3.0, 0], [-3, 0], [0, 1], [0, -1]])
    assert effective_rank(cross) == pytest.approx(0.75**-0.75 * 0.25**-0.25)
    assert effective_rank(cross[:1]) == effective_rank(torch.ones(5, 3)) == 0


@pytest.mark.parametrize(
    ("length", "velocity", "acceleration"), [(80, 0, 0), (81, 40, 0), (120, 40, 0), (161, 60, 20), (530, 140, 20)]
)
def test_velocity_and_acceleration_by_hand(length, velocity, acceleration):
    # n orthogonal rows have rank n - 1 once centred. So the prefixes have 40, 80, 120... and gain 40, 60, 80...
    assert rank_measures(torch.eye(length)) == pytest.approx((length - 1, velocity, acceleration), abs=1e-3)
