import random

import pytest
import torch

from mmrl.pages import excerpts
from mmrl.pages.curves import MOST_POINTS, Curve, chart
from mmrl.pages.history import MOST_STEPS, History
from mmrl.pages.writing import write_whole
from mmrl.policy.loading import load_adapter
from tests.helpers import bare_prompt, random_answers
from tests.mmrl.pages.reading import MARKUP, read_page

RUN = {"method": "GRPO", "model_name": "m", "folder": "f", "stage": "fit", "trains": True, "status": "running"}


@pytest.fixture
def shown(tmp_path):
    def show(history, step):
        write_whole(tmp_path / "page.html", history.as_page(RUN | {"step": step, "total": None, "time": "now"}))
        return read_page(tmp_path / "page.html")

    return show


def test_a_long_curve_keeps_its_size_its_sum_and_its_ends():
    curve = Curve()
    for step in range(1, 10_001):
        curve.add(step, 3.0 * step)
    assert MOST_POINTS / 2 <= len(curve.points) <= MOST_POINTS
    assert (curve.first, curve.last, curve.total) == (3, 30_000, pytest.approx(3 * 10_000 * 10_001 / 2))
    assert [value for _, value, _ in curve.points] == pytest.approx([3 * step for step, _, _ in curve.points])


def test_a_chart_puts_values_at_their_ticks_and_within_the_plot():
    curve = Curve()
    for step, value in [(0, 0.0), (5, 1.0), (5, 9.0), (7, float("nan")), (10, 0.4)]:
        curve.add(step, value)
    drawn = chart("", {"a": curve}, 10)
    assert drawn["lines"][0]["path"] == "46.0,186.0 216.0,10.0 386.0,115.6"
    assert (115.6, "0.4") in drawn["y_ticks"]
    assert drawn["x_ticks"][-1] == (386, "10")

    stream = random.Random(0)
    for _ in range(300):
        curve, middle, spread = Curve(), *(stream.choice([0, 1, -1]) * 10 ** stream.uniform(-9, 9) for _ in "ab")
        for step in range(stream.randint(1, 5)):
            curve.add(step, middle + spread * stream.random())
        drawn = chart("", {"a": curve}, 4)
        assert 2 <= len({label for _, label in drawn["y_ticks"]}) == len(drawn["y_ticks"]) <= 8
        assert all(10 <= y <= 186 for _, y, _, _ in drawn["lines"][0]["dots"])


def test_a_long_run_keeps_a_few_steps_spread_over_it_and_a_small_page(shown, tmp_path):
    history = History()
    for step in range(1, 5001):
        history.add_metrics(step, {"train/reward": step % 7, f"own/{step}": 1.0})
        history.add_training(step, [])
        history.add_evaluation(step, [])
    history.add_metrics(5000, {"val/reward": 1.0})
    steps = sorted(history.training)
    assert (len(steps), steps[0], steps[-1], list(history.evaluation)) == (MOST_STEPS, 1, 5000, [1, 5000])
    assert max(torch.tensor(steps).diff()) < 2000
    assert "Held-out reward" in shown(history, 5000).text
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_phases_share_the_time_of_a_step(shown):
    history = History(training={1: []})
    history.add_metrics(1, {"time/step": 4.0, "time/update": 1.0, "time/sample": 2.0})
    history.add_metrics(2, {"time/step": 6.0, "time/update": 2.0, "time/sample": 4.0})
    legend = shown(history, 2).find(".phases")[0].find(".legend")[0]
    assert " ".join(legend.text.split()) == "sample 3 s 60% update 1.5 s 30% other 0.5 s 10%"


def test_groups_with_credit_come_first_and_a_long_answer_loses_its_middle(tiny, shown):
    rollouts = random_answers([bare_prompt(), bare_prompt()], [[2, 2], [3, 1500, 3, 3, 3, 3, 3]])
    rollouts.texts = ["a", "a", "b", "c", "d", "e", "f", "g", "g"]
    rollouts.reward = torch.tensor([1, 1, 2, 9, 4, 3, 5, 0, 0.0])
    rollouts.set_advantage(torch.tensor([0, 0, -1, 4, 1, 0, 2, -2, -2.0]))
    rollouts.token_advantage[3, 1499], rollouts.loss_mask[3, 0] = 8, False
    found = excerpts.of_training(rollouts, load_adapter(tiny()).tokenizer, 1)
    assert [(answer["reward"], answer["times"]) for answer in found[0]["answers"]] == [(9, 1), (4, 1), (3, 1), (0, 2)]

    best, *_, worst = shown(History(training={1: found}), 1).find(".completion")
    tokens = best.find(".t")
    assert (len(tokens), best.find(".tag")[0].text) == (excerpts.MOST_TOKENS, "500 tokens not shown")
    assert [tokens[place].style("--c") for place in (0, 1, -1)] == [0, 0.5, 1]
    assert (best.find(".out"), best.find(".down")) == (tokens[:1], [])
    assert [token.style("--c") for token in worst.find(".down")] == [0.25] * 3


def test_markup_stays_text_in_every_field(tiny, shown):
    tokenizer = load_adapter(tiny()).tokenizer
    ids = tokenizer.encode(MARKUP + "\x00é😀")
    prompt = bare_prompt()
    prompt.sample.messages[0]["content"] = [{"type": "text", "text": MARKUP + "\ud800"}]
    prompt.sample.id = prompt.sample.answer = MARKUP
    rollouts = random_answers([prompt], [[len(ids)]])
    rollouts.completion_ids[0] = torch.tensor(ids)
    history = History()
    history.add_metrics(1, {MARKUP: 1.0, "train/reward/<b>": 1.0})
    history.add_training(1, excerpts.of_training(rollouts, tokenizer, 1))
    history.add_evaluation(1, [excerpts.of_prediction(prompt, [MARKUP])])
    page = shown(history, 1)
    assert page.find(".tokens")[0].text == MARKUP + "\\x00é😀"
    assert page.find(".question")[0].text == MARKUP + "\\ud800"
    assert page.text.count(MARKUP) == 2 * 4 + 1  # the question, id, reference and completion of each, and the metric
