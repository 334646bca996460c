from itertools import permutations
from random import Random

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.study import tasks
from benchmarks.study.model import make_tokenizer
from benchmarks.study.parts import FinalAnswer
from mmrl import Sample
from mmrl.rewards import Completion

WEIGHTS = {"sum": (1, 1, 1, 1), "order": (27, 9, 3, 1)}


def shown_digits(record, folder):
    """The label of the scan that is nearest to each square of the record's pictures."""
    paths = record.get("images") or record["videos"][0]["video"]
    squares = np.hsplit(np.hstack([Image.open(folder / path) for path in paths]), 4)
    scans, labels = load_digits(return_X_y=True)
    inks = [(255 - np.asarray(Image.fromarray(each).resize((8, 8)), float)).ravel() * 16 / 255 for each in squares]
    return [int(labels[((scans - ink) ** 2).sum(axis=1).argmin()]) for ink in inks]


@pytest.mark.parametrize("name", tasks.TASKS)
def test_the_key_tokens_name_what_is_shown_and_decide_the_answer(name, tmp_path):
    tokenizer = make_tokenizer()
    for record in tasks.records(name, "any", range(1797), 12, tmp_path):
        digits, response = shown_digits(record, tmp_path), record["response"]
        ids = tokenizer.encode(response)
        tokens = tokenizer.convert_ids_to_tokens(ids)
        assert 40 <= len(ids) <= 80
        assert tokenizer.decode(ids) == response
        assert [int(tokens[place]) for place in tasks.key_tokens(tokens)] == digits
        assert int(record["answer"]) == np.dot(WEIGHTS[name], digits) % 10

        wrong = tasks.worked_answer(tasks.TASKS[name], [(digits[0] + 1) % 10, *digits[1:]], Random(0))
        texts = {response: 1, wrong: 0, wrong[:-1] + record["answer"]: 1, f"{response} 3": 0}
        sample = Sample([], answer=record["answer"])
        assert {text: FinalAnswer().score(Completion(text, sample)) for text in texts} == texts


def test_only_the_video_tasks_answer_depends_on_order():
    def answers(name):
        return {tasks.worked_answer(tasks.TASKS[name], order, Random(0))[-1] for order in permutations([1, 2, 4, 7])}

    assert answers("sum") == {"4"}
    assert answers("order") == set("02468")


def test_slips_are_the_three_habits():
    def digits(slips):
        words = tasks.worked_answer(tasks.TASKS["sum"], [7, 9, 5, 2], Random(0), slips).split()
        return "".join(filter(str.isdigit, words))

    assert digits(0) == "7952" + "796" + "651" + "123" + "3"
    assert digits(1) == "1452" + "145" + "551" + "123" + "3"


@pytest.mark.parametrize("name", tasks.TASKS)
@pytest.mark.parametrize("slips", [0, 1])
def test_each_habit_is_found_where_it_applies(name, slips):
    task = tasks.TASKS[name]
    response, completion = (tasks.worked_answer(task, [7, 9, 5, 2], Random(0), each) for each in (0, slips))
    assert list(tasks.habits(task, response, completion)) == [(habit, not slips) for habit in tasks.HABITS]
