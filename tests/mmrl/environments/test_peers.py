"""Environments and tools that are written to other trainers' interfaces, each named as a user would name it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mmrl.datamodules.check.records import DatasetStats, open_dataset
from mmrl.datamodules.check.rewards import try_rewards
from mmrl.datamodules.predictions import scored

from mmrl import GRPO, MMRLError
from mmrl.rewards import FunctionReward
from tests.helpers import fit, make_policy, picture, sample
from tests.mmrl.environments.players import call, play, save_caller, shown
from tests.mmrl.teachers.models import build, data

pytestmark = pytest.mark.usefixtures("project")

TRL = '''
from PIL import Image

made = []


class Counter:
    def __init__(self):
        made.append(self)

    def reset(self, target, **record):
        self.count, self.target = 0, target
        shown = [{"type": "image", "image": Image.new("RGB", (56, 56), "red")}] * (made.index(self) % 2)
        return [{"type": "text", "text": f" Count to {target}."}, *shown]

    async def add(self, step: int) -> list:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.count += step
        return [{"type": "image", "image": Image.new("L", (56, 56))}, {"type": "text", "text": str(self.count)}]

    def get_reward(self):
        return float(self.count == self.target)


class Idle:
    def reset(self, images, **record):
        self.count = -images[0].width


def counted(environments, **kwargs):
    return [each.count for each in environments]
'''


def record(**columns):
    return replace(sample("Go.", [picture(0)]), columns=columns)


def test_trls_environments_are_chosen_by_column_reused_and_reach_the_rewards(tiny):
    Path("games.py").write_text(TRL)
    samples = [record(environment="count", target=5), record(environment="idle")]
    factories = {"count": "games.py:Counter", "idle": "games.py:Idle"}
    scripts = [call("add", step=2) + call("add", step=3), "Done"], [call("add", size=1), "Oops"]
    seen = play(tiny(), *scripts, samples=samples, steps=2, environment_factory=factories, rewards=["games.py:counted"])
    rollouts = seen.rollouts[1]
    assert rollouts.rewards["counted"].tolist() == [5, 0, -64, -64]
    assert rollouts.rewards["environment_reward"].nan_to_num(9).tolist() == [1, 0, 9, 9]
    assert [part["text"] for parts in shown(rollouts) for part in parts[1:]] == ["2", "5"]
    assert "unexpected keyword argument 'size'" in shown(rollouts, 1)[0]
    assert ['"add"' in prompt.text for prompt in rollouts.prompts] == [True, False]
    assert len({id(each.environment) for step in seen.rollouts for each in step.episodes[:2]}) == 2
    with pytest.raises(MMRLError, match=r"its environment is 'chess'. Make it one of count, idle"):
        play(tiny(), ["."], samples=[record(environment="chess")], environment_factory=factories)
    with pytest.raises(MMRLError, match="it names no environment"):
        play(tiny(), ["."], samples=[record(game="count")], environment_factory=factories)


def test_what_reset_gives_extends_the_last_message_of_its_own_episode(tiny, tmp_path):
    Path("games.py").write_text(TRL)
    model = save_caller(tiny(), tmp_path / "caller")
    module = build(model, GRPO, environment_factory="games.py:Counter", rewards=None, max_turns=1)
    rollouts, policy = fit(module, data=data([record(target=5)])).rollouts[0], make_policy(model, share_prefix=False)
    assert list(module.rewards.rewards) == ["environment_reward"]
    assert sorted(len(own[0].context.media) for own in rollouts.inserts) == [0, 1]
    for row, (opening,) in enumerate(rollouts.inserts):
        *earlier, last = rollouts.prompts[0].sample.messages
        last = {**last, "content": last["content"] + opening.context.sample.messages[0]["content"]}
        whole = replace(record(), messages=[*earlier, last], images=[picture(0), *opening.context.sample.images])
        alone = replace(rollouts.select([row]), prompts=[policy.adapter.prepare(whole, whole.images)], inserts=[])
        torch.testing.assert_close(policy.measure(alone).logp[0], rollouts.sampler_logp[row], atol=1e-4, rtol=0)


VERL = """
from types import SimpleNamespace

events = []


class OpenAIFunctionToolSchema(SimpleNamespace):
    @classmethod
    def model_validate(cls, given):
        return cls(function=SimpleNamespace(**given["function"]), model_dump=lambda **_: given)


class Flip:
    def __init__(self, config, tool_schema):
        self.config, self.tool_schema, self.name = config, tool_schema, tool_schema.function.name

    async def create(self, instance_id=None, **kwargs):
        events.append(kwargs["create_kwargs"]["note"])
        return "id", None

    async def execute(self, instance_id, parameters, **kwargs):
        image = kwargs["agent_data"].image_data[0].rotate(parameters["angle"])
        return SimpleNamespace(text=self.config["says"], image=[image], video=None), -0.05, {}

    async def release(self, instance_id, **kwargs):
        events.append(f"released {instance_id}")


def lookup(word: str):
    '''Looks it up.

    Args:
        word: Which.
    '''
    return {"text": word.upper()}, 0.25, {}
"""
CONFIG = """
tools:
  - class_name: flip_tool.Flip
    config: {type: native, says: Flipped.}
    tool_schema: {type: function, function: {name: flip, description: Turns it., parameters: {type: object}}}
"""


def test_verls_tool_classes_and_functions_with_their_step_rewards(tiny):
    Path("flip_tool.py").write_text(VERL)
    Path("tools.yaml").write_text(CONFIG)
    extra = {"tools_kwargs": {"flip": {"create_kwargs": {"note": "made"}}}, "tool_selection": ["flip", "lookup"]}
    scripts = [call("flip", angle=90), call("lookup", word="a"), "."], [call("flip"), "."]
    tools = ["tools.yaml", "flip_tool:lookup", "CropImage"]
    seen = play(tiny(), *scripts, samples=[record(extra_info=extra)], tools=tools, rewards=["ExactAnswer"])
    rollouts = seen.rollouts[0]
    assert shown(rollouts) == [[{"type": "image"}, {"type": "text", "text": "Flipped."}], "A"]
    assert (rollouts.episodes[0].step_rewards, rollouts.reward[0]) == ([-0.05, 0.25, 0], 0)
    assert seen.metrics[0]["train/step_reward"] == pytest.approx(0.1)
    assert sorted(__import__("flip_tool").events) == ["made", "made", "released id", "released id"]
    assert "crop_image" not in rollouts.prompts[0].text


DEEP_EYES = """
class ToolBase:
    @classmethod
    def create(cls, name):
        return cls(name, "", {})


class Halves(ToolBase):
    name = "halves"

    def __init__(self, name, description, parameters):
        pass

    def reset(self, raw_prompt, multi_modal_data, origin_multi_modal_data, **kwargs):
        self.image = origin_multi_modal_data["image"][0]
        self.note = f"{raw_prompt[0]['content'][7:]} {multi_modal_data['image'][0].size} {self.image.size}"

    def execute(self, action_string, **kwargs):
        if action_string == "look":
            text = f"\\n<|im_start|>user\\n<image>{self.note}<|end|>\\n<|im_start|>assistant\\n"
            return {"prompt": text, "multi_modal_data": {"image": [self.image.crop((0, 0, 56, 56))]}}, 0.1, False, {}
        if action_string == "chat":
            return [{"role": "user", "content": "Hello."}], 0, False, {}
        return "", 0, True, {}
"""


def test_deep_eyes_environments_write_their_own_markup(tiny):
    Path("halves.py").write_text(DEEP_EYES)
    samples = [replace(sample("Go.", [picture(0, 840, 560)]), columns={"env_name": name}) for name in ("halves", "")]
    rollouts = play(tiny(), ["look", "chat", "1"], samples=samples, environment_factory="halves.py:Halves").rollouts[0]
    image = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    assert [each.transcript for each in rollouts.episodes[::2]] == [
        f"look<|end|>\n<|im_start|>user\n{image}Go. (112, 56) (840, 560)<|end|>\n<|im_start|>assistant\n"
        "chat<|end|><|im_start|>user: Hello.<|end|><|im_start|>assistant:1<|end|>",
        "look<|end|>",
    ]


def test_check_tries_what_it_can_without_an_environment_and_keep_refuses_episodes(tiny):
    Path("games.py").write_text(TRL)
    source = data([record(target=5)])

    def tried(*rewards):
        module = build(tiny(), GRPO, environment_factory="games.py:Counter", rewards=list(rewards))
        return try_rewards(module.rewards, open_dataset(source, "train", module.preparer), 1, DatasetStats())

    for report in (tried("games.py:counted"), tried(FunctionReward(lambda completion: len(completion.episode.turns)))):
        assert (report.tried, report.problems, report.faults()) == (1, [], [])
    assert "timeout: 0" in tried(FunctionReward("games.py:counted")).problems[0]["message"]
    with pytest.raises(MMRLError, match="Episodes cannot be read back"):
        next(scored(None, source, [{"id": "1", "episodes": []}]))
