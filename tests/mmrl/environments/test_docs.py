"""The pages on tools and critics, through the real command."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, SFT, credit, environments
from mmrl.cli.trainer import TrainerCLI
from tests.helpers import (
    ROOT,
    Checksum,
    doc_commands,
    doc_examples,
    fit,
    picture,
    read_jsonl,
    read_metrics,
    relative_error,
    write_jsonl,
)
from tests.mmrl.environments.players import Scripted, call, save_caller
from tests.mmrl.teachers.models import data, records

PAGES = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("tools.md", "critic.md"))
LINES = re.findall(r"^\|[^|]*\| `(--model[^`]*)`", PAGES, re.MULTILINE)
SKILLS = "def skills(completion):\n    return {'episode': 'Look.', 1: f'Not {completion.text}'}\n"
ZOOMS = [call(bbox_2d=[0, 0, side, 500]) for side in (500, 900)]
THINKER = "From 1 to 2.<action>choose frames between 1 and 2</action>"


@pytest.fixture
def my_tools(project):
    Path("my_tools.py").write_text("\n".join([*doc_examples("tools.md", "python"), SKILLS]))


class Paying(environments.CropImage):
    def __call__(self, arguments, media):
        return replace(super().__call__(arguments, media), reward=arguments["bbox_2d"][2] / 1000)


def test_every_public_name_is_on_a_page():
    names = [*environments.__all__, "GiGPOCredit", "PhaseCredit", "ToolUseCredit"]
    assert [name for name in names if name not in PAGES] == []
    assert {name for name in credit.__all__ if "reads_episodes" in getattr(credit, name).traits} <= set(names)


def gradient(tiny, line):
    words = ["--model.model_name", tiny(), "--model.rewards", "[ExactAnswer]", "--model.group_size", "4"]
    words += ["--model.tools", f"[{__name__}:Paying]", "--model.max_turns", "3", "--model.max_new_tokens", "400"]
    module = TrainerCLI(None, [*words, "--model.temperature", "0.3", *shlex.split(line)]).model
    module.sampler = Scripted([ZOOMS[0], "1"], [ZOOMS[1] + THINKER, ZOOMS[0], "1"], ["1"], [ZOOMS[1]] * 3)
    columns = {"skill": ["Look."] * 4, "extra_info": [{"video_segment": [0, 0, 42, 28]}] * 4}
    for rule in module.credit:
        rule.threshold = 99  # of ToolUseCredit
    return fit(module, 2 if "SAO" in line else 1, data(records(**columns)[:1])).gradients[-1]


@pytest.fixture(scope="module")
def plain(tiny):
    return gradient(tiny, "")


@pytest.mark.parametrize("line", LINES, ids=lambda line: re.sub(r"--model\.?", "", line).strip()[:40])
def test_a_line_of_the_pages_changes_the_gradient(tiny, my_tools, plain, line):
    assert 1e-4 < relative_error(gradient(tiny, line), plain) < 100


def test_the_pages_command_and_environment_and_the_report(project, my_tools, mmrl, tiny):
    write_jsonl(project / "train.jsonl", read_jsonl(project / "data.jsonl"))
    words = [*doc_commands("tools.md")[-1], "--model.model_name", save_caller(tiny(), project / "caller")]
    words += ["--model.max_new_tokens", 20, "--model.rewards+=my_rewards.py:odd", "--data.batch_size", 4]
    status, printed = mmrl(*words, "--trainer.accelerator", "cpu", "--data.num_workers", 0)
    assert status == 0, printed
    episodes = [line["episode"] for line in read_jsonl(project / "runs/version_0/completions.jsonl")]
    assert (
        read_metrics(project / "runs/version_0")[0]["train/tool_calls"] == sum(len(x["calls"]) for x in episodes) / 32
    )
    page = (project / "runs/version_0/report.html").read_text()
    assert re.search(r'class="observation">\s*<div class="media[ many]*">\s*<figure><img src="data:image/jpeg', page)
    assert "<tool_call>" not in page
    with pytest.warns(UserWarning, match="my_tools.py:add"):
        assert not GRPO.load_from_checkpoint(
            project / "runs/version_0/checkpoints/last.ckpt", trust_checkpoint=False
        ).environments

    module = GRPO(tiny(), environment_factory="my_tools.py:Guess", sampler=Scripted(["2", "1"]), rewards=[Checksum()])
    assert fit(module, data=data()).metrics[0]["train/step_reward"] == pytest.approx(-0.1)


ARGUMENTS = {"bbox_2d": [0, 0, 9, 9]}
WRITTEN = '{"name": "crop_image", "arguments": {"bbox_2d": [0, 0, 9, 9]}}'


@pytest.mark.parametrize(
    "turns",
    [
        [
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "crop_image", "arguments": ARGUMENTS | {"x": None}}}],
            },
            {"role": "tool", "content": "<image>"},
        ],
        [{"role": "tool_call", "content": WRITTEN}, {"role": "tool_response", "content": "<image>"}],
        [{"from": "function_call", "value": WRITTEN}, {"from": "observation", "value": "<image>"}],
    ],
)
def test_a_transcript_in_each_layout_is_learnt_whole_and_rl_starts_before_its_call(tiny, turns):
    messages = [{"role": "user", "content": "<image>What?"}, *turns, {"role": "assistant", "content": "A cat"}]
    source = ImageDataModule([{"messages": messages, "images": [picture(0), picture(1)]}], batch_size=1, num_workers=0)
    module = SFT(tiny(), tools=["CropImage"])
    rollouts = fit(module, data=source).rollouts[0]
    learnt = module.preparer.adapter.tokenizer.decode(rollouts.completion_ids[0])
    assert learnt == f" <tool_call>\n{WRITTEN}\n</tool_call><|end|> A cat<|end|>"
    assert len(rollouts.inserts[0][0].context.media) == 1
    (prompt,) = fit(GRPO(tiny(), tools=["CropImage"], max_new_tokens=1), data=source).rollouts[0].prompts
    assert (len(prompt.media), prompt.sample.question, prompt.sample.answer) == (1, "What?", "A cat")
