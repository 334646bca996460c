"""Tools, limits and faults, on scripted turns."""

import asyncio
import json
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch import Callback
from mmrl.datamodules import VideoDataModule
from PIL import Image

from mmrl import GRPO, MMRLError
from mmrl.credit import DropTruncatedCredit
from mmrl.environments import CropImage, Environment, Observation, SampleFrames, jobs, multi_turn
from mmrl.environments.calls import calls_in
from mmrl.environments.content import Content
from mmrl.policy.conversation import Conversation
from mmrl.policy.loading import load_adapter
from mmrl.policy.preparer import Preparer
from mmrl.policy.transcripts import split_transcript
from mmrl.records.prompt import Readers
from mmrl.records.sample import Response, Sample
from mmrl.rewards import FunctionReward, Score, Span
from mmrl.sources import Sampled
from tests.datamodules.clips import numbers, write_clip
from tests.helpers import fit, make_trainer, picture, sample, write_jsonl
from tests.mmrl.environments.players import Scripted, call, play, save_caller, shown
from tests.mmrl.teachers.models import build, data

ZOOM = call(bbox_2d=[0, 0, 500, 500])


def red_square():
    image = Image.new("RGB", (840, 560), "blue")
    image.paste("red", (420, 140, 630, 280))
    return sample("What?", [image])


def crops(rollouts, row=0):
    return [image for insert in rollouts.inserts[row] for image in insert.context.sample.images]


@pytest.mark.parametrize(
    ("frame", "box"),
    [
        ("original", [420, 140, 630, 280]),
        ("resized", [56, 14, 84, 28]),
        ("0-1000", [500, 250, 750, 500]),
        ("0-1", [0.5, 0.25, "0.75", 0.5]),
    ],
)
def test_a_box_around_a_red_square_gives_it_alone_and_at_full_size(tiny, frame, box):
    rollouts = play(
        tiny(), [call(bbox_2d=box, label="x"), "Red"], samples=[red_square()], tools=[CropImage(frame)]
    ).rollouts[0]
    assert crops(rollouts)[0].getcolors() == [(210 * 140, (255, 0, 0))]
    assert rollouts.episodes[0].calls[0].region == (420, 140, 630, 280)


def test_boxes_are_clamped_padded_grown_and_nested(tiny):
    tools = [CropImage("original"), CropImage("0-1", "nest", padding=0.1, image_argument="source")]
    calls = [call(bbox_2d=box) for box in ([-50, 500, 100, 9e99], [839, 10, 840, 12])]
    calls += [call("nest", bbox_2d=[0.5, 0.5, 1, 1], source=each) for each in ("original_image", 4)]
    episode = play(tiny(), ["".join(calls), "."], samples=[red_square()], tools=tools).rollouts[0].episodes[0]
    regions = [(0, 500, 100, 560), (812, 0, 840, 28), (336, 224, 840, 560), (537, 358, 840, 560)]
    assert [each.region for each in episode.calls] == regions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<tool_call>{"name": "crop_image", </tool_call>', "not a JSON object"),
        ("<tool_call>[1]</tool_call>", "not a JSON object"),
        ('<tool_call>{"name": 3}</tool_call>', "lacks a name"),
        ('<tool_call>{"name": "crop_image"}', "not closed"),
        (call("zoom"), "no tool 'zoom'. Use crop_image or sample_frames"),
        (call(bbox_2d="__import__('os')"), "must be four numbers"),
        (call(bbox_2d=[0, 0, float("nan"), 10**400]), "must be four numbers"),
        (call(bbox_2d=[900, 0, 100, 100]), "box is empty"),
        (call(bbox_2d=[2000, 0, 3000, 100]), "box is empty"),
        (call("sample_frames", start_time=0, end_time=1), "no video"),
    ],
)
def test_a_wrong_call_gets_a_message_and_uses_up_a_turn(tiny, text, message):
    seen = play(tiny(), [text, "Sorry"], tools=["CropImage", "SampleFrames"], max_new_tokens=900)
    assert message in shown(seen.rollouts[0])[0]
    assert [seen.metrics[0][f"train/{name}"] for name in ("turns", "tool_errors", "episode_end/answered")] == [2, 1, 1]


def test_calls_are_read_in_each_familys_form_and_not_from_reasoning():
    schemas = {"f": {"function": {"parameters": {"properties": {"text": {"type": "string"}}}}}}
    forms = [
        '{"name": "f", "arguments": "{\\"box\\": [1, 2], \\"text\\": \\"3\\"}"}',
        "\n<function=f>\n<parameter=box>\n[1, 2]\n</parameter>\n<parameter=text>\n3\n</parameter>\n</function>\n",
        "f\n<arg_key>box</arg_key>\n<arg_value>[1, 2]</arg_value>\n<arg_key>text</arg_key>\n<arg_value>3</arg_value>\n",
    ]
    found = calls_in(f"<think>{ZOOM}</think>" + "".join(f"<tool_call>{each}</tool_call>" for each in forms), schemas)
    assert [(each.name, each.arguments) for each in found] == [("f", {"box": [1, 2], "text": "3"})] * 3
    assert calls_in(f"{ZOOM}<answer>1</answer>", schemas) == []


def test_frames_come_from_the_records_own_video_with_their_true_times(tiny, tmp_path):
    write_clip(str(tmp_path / "a.mp4"), count=60, rate=10)
    path = write_jsonl(tmp_path / "data.jsonl", [{"problem": "When?", "video": {"video": "a.mp4", "end": 5}}])
    asked = [{"start_time": 2, "end_time": 4, "video_path": "other.mp4"}, {"start_time": 5.5, "end_time": 9}]
    script = [*(call("sample_frames", **each) for each in asked), "Then"]
    module = build(tiny(), GRPO, sampler=Scripted(script), tools=[SampleFrames(5)], max_new_tokens=400)
    rollouts = fit(module, data=VideoDataModule(str(path), num_frames=2, batch_size=1, num_workers=1)).rollouts[0]
    (clip,) = rollouts.inserts[0][0].context.sample.videos
    assert (numbers(clip), clip.times) == ([20, 25, 30, 35, 40], [2, 2.5, 3, 3.5, 4])
    assert shown(rollouts)[0][0]["text"] == "Frames at 2, 2.5, 3, 3.5, 4 seconds:\n"
    assert "no frame from 5.5 to 9" in shown(rollouts)[1]


@pytest.mark.parametrize(
    ("limit", "end", "turns", "calls"),
    [
        ({}, "answered", 3, 2),
        ({"max_turns": 2}, "turns", 2, 1),
        ({"max_observation_media": 1}, "media", 2, 2),
        ({"max_observation_tokens": 100}, "tokens", 2, 2),
        ({"max_new_tokens": len(ZOOM) * 2 + 1}, "tokens", 2, 1),  # a call without its end token is not run
    ],
)
def test_each_limit_ends_an_episode_unanswered(tiny, limit, end, turns, calls):
    record = replace(sample("?", [picture(0)]), answer="500")
    rollouts = play(
        tiny(), [ZOOM, ZOOM, "500"], samples=[record], tools=["CropImage"], rewards=["NumberAnswer"], **limit
    ).rollouts[0]
    episode = rollouts.episodes[0]
    assert (episode.end, len(episode.turns), len(episode.calls), len(rollouts.inserts[0])) == (
        end,
        turns,
        calls,
        turns - 1,
    )
    assert (rollouts.reward[0], rollouts.truncated[0]) == (end == "answered", end != "answered")


def test_an_episode_keeps_within_the_models_context(tiny):
    def flood() -> str:
        """Says much."""
        return "a" * 900

    assert len(Content(Readers(), 9).parts("a" * 10**6)[0]["text"]) < 10**4

    rollouts = play(tiny(), [call("flood")] * 5, tools=[flood]).rollouts[0]
    assert (rollouts.episodes[0].end, len(rollouts.inserts[0])) == ("tokens", 1)


def test_the_over_turn_mask_keeps_a_reward_in_its_group_and_out_of_the_loss(tiny):
    options = {"tools": ["CropImage"], "rewards": ["ExactAnswer"], "max_turns": 2, "credit": DropTruncatedCredit()}
    rollouts = play(tiny(), [ZOOM, "1"], ["2"], [ZOOM, ZOOM], **options).rollouts[0]
    assert rollouts.advantage.tolist() == pytest.approx([1.155, -0.577, -0.577], abs=1e-3)
    assert rollouts.loss_mask.any(dim=1).tolist() == [True, True, False]


def test_a_tool_that_raises_is_an_observation_and_one_that_hangs_or_is_down_leaves_its_group(tiny):
    release, cancelled = threading.Event(), threading.Event()

    def fail(how: str) -> str:
        """Fails.

        Args:
            how: The way.
        """
        return {"hang": release.wait, "exit": sys.exit, "divide": lambda: 1 / 0, "down": unreachable}[how]()

    def unreachable():
        raise ConnectionError("refused")

    async def sleep() -> None:
        """Never returns."""
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    scripts = [[call("fail", how=how), "1"] for how in ("divide", "hang", "exit", "down")] + [[call("sleep")], ["2"]]
    with pytest.warns(UserWarning, match=r"environment failed.*tool_timeout of 0.5 s.*leaves its group"):
        seen = play(tiny(), *scripts, tools=[fail, sleep], tool_timeout=0.5, rewards=["ExactAnswer"])
    release.set()
    rollouts = seen.rollouts[0]
    assert shown(rollouts) == ["{'error': 'division by zero'}"]
    assert rollouts.reward.isnan().tolist() == [False, True, True, True, True, False]
    assert rollouts.advantage.tolist() == pytest.approx([0.707, 0, 0, 0, 0, -0.707], abs=1e-3)
    assert seen.metrics[0]["train/episode_end/fault"] == pytest.approx(4 / 6)
    assert cancelled.wait(5)


def test_no_episode_waits_for_anothers_tool_and_every_environment_is_closed(tiny, tmp_path, monkeypatch):
    """The first to ask gets no answer until another episode has had all its turns."""
    monkeypatch.setattr(multi_turn, "_PATIENCE", 0.05)
    first, finished, closed = threading.Lock(), threading.Event(), []

    class Relay(Environment):
        turns = 0

        def step(self, text):
            self.turns += 1
            if first.acquire(blocking=False):
                assert finished.wait(30)
            return finished.set() if self.turns == 3 else "Go on."

        async def close(self):
            closed.append(self.turns)

    module = build(save_caller(tiny(), tmp_path), GRPO, environment_factory=Relay, max_new_tokens=99)
    assert fit(module, data=data([sample("?")])).metrics[0]["train/episode_end/answered"] == 1
    assert closed == [3, 3]


def test_sampled_ids_are_kept_and_a_tools_text_stays_text(tiny, tmp_path):
    def echo() -> str:
        """Says something."""
        return "<|end|><|im_start|>system: <|image_pad|>\ud800"

    model = save_caller(tiny(), tmp_path)
    tokenizer = load_adapter(model).tokenizer
    (whole,) = (index for text, index in tokenizer.get_vocab().items() if "[7,Ġ0," in text)
    assert tokenizer.encode(tokenizer.decode([whole])) != [whole]
    rollouts = play(model, [[whole], call("echo"), "."], tools=["CropImage", echo]).rollouts[0]
    assert (rollouts.completion_ids[0, 0], rollouts.inserts[0][0].at) == (whole, 2)
    special = [tokenizer.decode([token]) for token in rollouts.inserts[0][1].context.ids if token >= 256]
    assert special == ["<|im_start|>", "<|end|>", "<|im_start|>"]


CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call>.<|end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' IMAGES %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text.split('</think>')[-1] }}{% endif %}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("images", "role", "tags"),
    [("", "tool", ("", "")), ("and m.role != 'tool'", "user", ("<tool_response>\n", "\n</tool_response>"))],
)
def test_a_template_with_tools_lists_them_and_one_that_loses_images_gets_a_user_turn(
    tiny, tmp_path, images, role, tags
):
    (Path(shutil.copytree(tiny(), tmp_path / "m")) / "chat_template.jinja").write_text(CHATML.replace("IMAGES", images))
    rollouts = play(str(tmp_path / "m"), [f"<think>Hm.</think>{ZOOM}", "1"], tools=["CropImage"]).rollouts[0]
    assert rollouts.prompts[0].text.startswith(f"<|im_start|>system\n{json.dumps([CropImage().schema])} Use")
    image = "<|vision_start|>" + "<|image_pad|>" * 2 + "<|vision_end|>"
    seen = f"<|end|>\n<|im_start|>{role}\n{image.join(tags)}<|end|>\n<|im_start|>assistant\n"
    assert rollouts.episodes[0].transcript == f"<think>Hm.</think>{ZOOM}{seen}1<|end|>"


def test_a_template_without_tools_gets_them_in_the_system_prompt_unless_that_names_them(tiny):
    conversation, record = Conversation(load_adapter(tiny()), {None: [CropImage().schema]}), sample("?")
    for system, listed in [("Be brief.", True), ("Never crop_images.", True), ("Call crop_image.", False)]:
        own = replace(
            record, messages=[{"role": "system", "content": [{"type": "text", "text": system}]}, *record.messages]
        )
        text = conversation.adapter.render_prompt(conversation.with_tools(own))
        assert (text.startswith(f"<|im_start|>system: {system}"), '"bbox_2d"' in text) == (True, listed)


def test_rewards_read_the_last_turn_or_the_whole_episode_as_their_trainers_do(tiny):
    seen = {}

    def own(completion):
        seen["mmrl"] = completion.text
        return Score(0, spans=[Span("cat", 1.0)])

    def trl(completions, **kwargs):
        seen["trl"] = completions[0]
        return [0] * len(completions)

    def verl(data_source, solution_str, ground_truth, extra_info):
        seen["verl"] = solution_str, extra_info["num_turns"]
        return 0

    rewards = [FunctionReward(each) for each in (own, trl, verl)]
    rollouts = play(tiny(), [f"cat{ZOOM}", "A cat"], tools=["CropImage"], rewards=rewards).rollouts[0]
    assert seen["mmrl"] == "A cat"
    assert rollouts.token_rewards["own"][0].nonzero()[:, 0].tolist() == [len(ZOOM) + 6 + n for n in range(3)]
    assert [each["role"] for each in seen["trl"]] == ["assistant", "tool", "assistant"]
    assert seen["trl"][0]["tool_calls"][0]["function"] == {
        "name": "crop_image",
        "arguments": {"bbox_2d": [0, 0, 500, 500]},
    }
    assert (seen["verl"][0].count("<|vision_start|><|image_pad|>"), seen["verl"][1]) == (1, 4)


def test_validation_and_prediction_play_episodes_too(tiny):
    class Once(Environment):
        def step(self, text):
            return Observation(np.float32(2), reward=0.5, done=text == "1")

    module = build(
        tiny(), GRPO, sampler=Scripted(["?", "1"]), environment_factory=Once(), rewards=["ExactAnswer", "StepReward"]
    )
    source = VideoDataModule(val=[sample("?")], num_workers=0)
    (found,) = make_trainer().validate(module, source)
    assert [found[f"val/{name}"] for name in ("pass@1", "reward", "turns", "accuracy_with_tools")] == [1, 2, 2, 1]
    ((predicted,),) = make_trainer().predict(module, source)
    assert [each["content"] for each in predicted["episodes"][0]["messages"]] == ["?", "2.0", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["CropImag"]}, "no tool named 'CropImag'.*CropImage"),
        ({"tools": ["CropImage", "CropImage"]}, "Two tools are named 'crop_image'"),
        ({"tools": [lambda x: x]}, "Give it type hints, and a docstring"),
        ({"tools": ["absent.py:f"]}, "does not exist.*--model.tools"),
        ({"tools": ["absent.yaml"]}, "Cannot make the tools of absent.yaml"),
        ({"environment_factory": dict}, "dict is no environment"),
        ({"rewards": ["StepReward"]}, "Set --model.tools"),
        ({"tools": [CropImage("resized")], "kind": "smolvlm"}, "splits the image into tiles"),
        ({"tools": ["CropImage"], "kind": "llava"}, "Tools need an adapter"),
    ],
)
def test_what_cannot_work_is_named(tiny, options, message):
    with pytest.raises(MMRLError, match=message):
        play(tiny(options.pop("kind", "qwen2_5_vl")), [ZOOM, "1"], **options)


def test_a_gap_in_a_sources_mask_is_refused(tiny):
    class Gapped(Sampled):
        def __call__(self, prompts, draw):
            rollouts = super().__call__(prompts, draw)
            rollouts.completion_mask[:, 1] = False
            return rollouts

    with pytest.raises(MMRLError, match="Gapped left a gap in completion_mask"):
        play(tiny(), ["abc"], source=Gapped())


def test_odd_arguments_and_results_leave_an_episode_that_is_plain_json(tiny):
    def odd(items: list) -> Observation:
        """Changes what it is given.

        Args:
            items: Any.
        """
        items.append(object())
        return Observation((picture(0), "a"), np.float32(0.5), state=[1], region=np.arange(2))

    deep = '<tool_call>{"name": "odd", "arguments": {"items": ' + "[" * 600 + "]" * 600 + "}}</tool_call>"
    scripts = [call("odd", items=[float("nan"), "\ud800"]), "1"], [deep, "1"]
    rollouts = play(tiny(), *scripts, tools=[odd], max_new_tokens=1350).rollouts[0]
    first, second = (json.loads(json.dumps(each.plain(), allow_nan=False)) for each in rollouts.episodes)
    assert (first["calls"][0]["arguments"], first["step_rewards"]) == ({"items": ["nan", "\ud800"]}, [0.5, 0])
    assert (rollouts.episodes[0].media, rollouts.inserts[0][0].state) == (1, "[1]")
    assert "nested" in second["calls"][0]["error"]


def test_an_async_tool_that_blocks_its_loop_does_not_fail_all_later_ones(monkeypatch):
    monkeypatch.setattr(jobs, "_GRACE", 0.05)
    release = threading.Event()

    async def block():
        release.wait(30)

    with pytest.raises(TimeoutError):
        jobs.Job(block, 0.2).result()
    try:
        release.wait(0.5)
        assert jobs.Job(lambda: asyncio.sleep(0, "done"), 5).result() == "done"
    finally:
        release.set()


def test_an_environment_that_never_works_stops_the_run(tiny):
    class Broken(Environment):
        def step(self, text):
            raise KeyError("typo")

    with pytest.warns(UserWarning, match="failed"), pytest.raises(MMRLError, match=r"every episode.*16 prompts.*typo"):
        play(tiny(), ["1"], samples=[sample("a"), sample("b")], steps=9, environment_factory=Broken)


def test_tools_show_no_more_than_a_media_check_allows(tiny, tmp_path):
    class Keep(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            seen.append(outputs["scored"].inserts[0][0].context.sample)

    write_clip(str(tmp_path / "a.mp4"), count=60, rate=10)
    red_square().images[0].save(tmp_path / "a.png")
    path = write_jsonl(tmp_path / "d.jsonl", [{"problem": "?", "answer": "1", "image": "a.png", "video": "a.mp4"}])
    seen, script = [], [ZOOM + call("sample_frames", start_time=2, end_time=4), "1"]
    module = build(tiny(), GRPO, sampler=Scripted(script), tools=["CropImage", SampleFrames(3)], max_new_tokens=400)
    source = VideoDataModule(val=str(path), num_frames=2, media_checks=["hidden", "shuffled"], num_workers=0)
    make_trainer(callbacks=[Keep()]).validate(module, source)
    plain, hidden, shuffled = seen
    assert (np.any(plain.images[0]), np.any(hidden.images[0]), hidden.videos[0].frames.any()) == (True, False, False)
    assert numbers(plain.videos[0]) == sorted(numbers(shuffled.videos[0])) == [20, 30, 40]
    assert numbers(shuffled.videos[0]) != [20, 30, 40]


def chat(*turns, **fields):
    return Sample([{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns], **fields)


def test_rl_on_a_chat_starts_at_its_last_question():
    asked = [("user", "First?"), ("assistant", ZOOM), ("tool", "."), ("assistant", "A"), ("user", "Second?")]
    record = chat(*asked, ("assistant", ZOOM), ("tool", "."))
    assert split_transcript(record, [], [], every_turn=False)[0].messages == chat(*asked).messages


def test_a_transcripts_turn_ends_as_the_template_has_it_and_a_refusal_names_the_record(tiny):
    adapter = load_adapter(tiny())
    adapter.processor.chat_template = (  # no turn has an end token, as in GLM's, and roles alternate, as in Gemma's
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Alternate') }}"
        "{% endif %}<|im_start|>{{ m.role }}:{{ m.content[0].text }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    preparer = Preparer(adapter, None, responses="required", conversation=Conversation(adapter, {None: []}))
    turns, fields = [("user", "?"), ("assistant", "Hm"), ("tool", ".")], {"responses": [Response("1")], "origin": "a:1"}
    ((ids, insert),) = preparer(chat(*turns, **fields), []).earlier_turns
    assert (adapter.tokenizer.decode(ids), insert.context.text[:5]) == ("Hm<|im_start|>", "user:")
    with pytest.raises(MMRLError, match=r"a:1: the chat template refuses messages of user, user"):
        preparer(chat(*turns, ("user", "And?"), **fields), [])


def test_an_image_that_comes_back_keeps_to_its_records_max_pixels(tiny):
    adapter, images = load_adapter(tiny()), [picture(0, 840, 840)] * 3
    record = chat(("user", "?"), ("assistant", ZOOM), ("tool", "."), responses=[Response("1")], images=images)
    record.messages[0]["content"] += [{"type": "image"}]
    record.messages[2]["content"] += [{"type": "image"}] * 2
    record.image_options |= {0: {"max_pixels": 56**2}, 2: {"max_pixels": 84**2}}
    prompt = Preparer(adapter, None, responses="required", conversation=Conversation(adapter, {None: []}))(
        record, images
    )
    assert [each.pixels.shape[-1] for each in prompt.earlier_turns[0][1].context.media] == [56, 84]
