import re

import pytest
import yaml
from jsonargparse import ArgumentParser

import mmrl.rewards
from mmrl.bonuses import Bonus
from mmrl.rewards import Reward, SpanJudge
from mmrl.rewards.scoring import RewardSet
from tests.helpers import ROOT, doc_examples
from tests.mmrl.rewards.helpers import record, rollouts_of, run

PAGES = ("rewards.md", "rewards-reference.md")


def examples(language):
    return [example for page in PAGES for example in doc_examples(page, language)]


def test_every_public_name_is_documented():
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in PAGES)
    assert [name for name in mmrl.rewards.__all__ if f"`{name}" not in text] == []


def test_the_python_examples():
    names = {"__name__": "examples"}
    for example in examples("python"):
        exec(example, names)
    rewards = [names["polite"], names["Keyword"]("red", weight=2), names["hedges"], SpanJudge(names["unsupported"])]
    rollouts, _ = run(rewards, rollouts_of(["I guess red", "please blue"], [record("blue", colours=["blue"])]))
    assert rollouts.reward.tolist() == [2, 2]
    assert {name: values.sum(dim=1).tolist() for name, values in rollouts.token_rewards.items()} == {
        "hedges": [-7, 0],
        "hedges/opening": [0.5, 0.5],
        "span_judge": [-3, 0],
    }


@pytest.mark.parametrize("example", examples("yaml"), ids=lambda example: re.search(r"path: (\w+)", example)[1])
def test_the_config_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    functions = [*examples("python"), "def compute_score(reward_inputs, format_weight): ..."]
    (tmp_path / "my_rewards.py").write_text("\n".join(functions))
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--rewards", type=list[Reward | str])
    parser.add_argument("--bonuses", type=list[Bonus] | None)
    listed = yaml.safe_load(example)["model"]
    rewards = RewardSet(parser.instantiate(parser.parse_object(listed)).rewards)
    rewards.close()
    assert len(rewards.rewards) == len(listed["rewards"])
