"""What the vLLM samplers do before and after the engine. None of this needs vLLM, or says that it works."""

import json
import random
import re
import socket
import sys
import warnings
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from mmrl.datamodules import ImageDataModule

from mmrl import DAPO, GRPO
from mmrl.cli.trainer import TrainerCLI
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler, VLLMSampler, VLLMServerSampler, VLLMWorker
from mmrl.samplers.vllm import base, server, worker
from mmrl.samplers.vllm.base import Reply, _check_reply, _rollouts, sending
from mmrl.samplers.vllm.media import _time_step, media_items
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import ConfigError, MMRLError
from tests.helpers import (
    ROOT,
    Checksum,
    bare_prompt,
    clip,
    fit,
    make_module,
    make_policy,
    mixed_samples,
    picture,
    prepare,
    sample,
)
from tests.mmrl.samplers.stand_in import StandIn

EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/vllm.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.fixture
def with_vllm(monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda name: name)


def test_short_names_in_python(tiny):
    assert isinstance(GRPO(tiny(), sampler="native").sampler, NativeSampler)
    assert isinstance(GRPO(tiny(), sampler="vllm").sampler, VLLMSampler)
    with pytest.raises(ConfigError, match="'native', 'vllm' or a Sampler, got 'sglang'"):
        GRPO(tiny(), sampler="sglang")


@pytest.mark.parametrize("name", ["native", "vllm"])
def test_a_short_name_trains_and_its_saved_config_is_read_back(project, mmrl, without_vllm, name):
    assert mmrl("fit", "--config", "run.yaml", "--model.sampler", name, "--trainer.max_steps", 1)[0] == 0
    assert f"class_path: mmrl.samplers.names.{name}\n" in (project / "runs/version_0/config.yaml").read_text()
    assert mmrl("validate", "--config", "runs/version_0/config.yaml")[0] == 0


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: re.search(r"path: (\w+)", example)[1])
def test_the_docs_configs_are_read(project, example):
    (project / "example.yaml").write_text(example)
    cli = TrainerCLI(None, ["--config", "run.yaml", "--config", "example.yaml"])
    built = [cli.model.sampler, cli.model.loss.correction, *cli.trainer.callbacks]
    assert re.search(r"path: (\w+)", example)[1] in [type(each).__name__ for each in built]


def test_a_server_cannot_be_used_without_vllm(project, mmrl, without_vllm):
    words = ["--model.sampler", "VLLMServerSampler", "--model.sampler.url", "http://127.0.0.1:8000"]
    status, printed = mmrl("fit", "--config", "run.yaml", *words)
    assert status == 1
    assert "vLLM is not installed. Run `pip install '.[vllm]'`" in printed
    assert "Traceback" not in printed
    assert "Loading weights" not in printed


def test_without_vllm_the_native_sampler_answers_with_the_same_settings_and_that_is_said_once(tiny, without_vllm):
    def run(sampler):
        module = make_module(GRPO, tiny("llava"), sampler=sampler)  # which vLLM's samplers would refuse
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (rollouts,) = fit(module).rollouts
            sampler.check(module)  # as a later stage does
        return rollouts.completion_ids.tolist(), [str(each.message) for each in caught if "vLLM" in str(each.message)]

    settings = {"top_k": 40, "top_p": 0.5, "max_answers": 3}
    sampler = VLLMSampler(tensor_parallel_size=8, **settings)
    answers, (said,) = run(sampler)
    assert (answers, []) == run(NativeSampler(**settings))
    assert answers != run(NativeSampler(top_k=40))[0]
    assert sampler._native.max_answers == 3
    assert re.search(r"not installed.*slower.*tensor_parallel_size .* no effect.*pip install", said)


def test_the_short_name_takes_options(project, mmrl):
    words = ["--model.sampler", "vllm", "--model.sampler.gpu_memory_utilization", 40]
    status, printed = mmrl("fit", "--config", "run.yaml", *words)
    assert status == 1
    assert "gpu_memory_utilization must be above 0 and below 1, got 40" in printed


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VLLMSampler(engine_kwargs={"tensor_parallel_size": 2}), r"set --model\.sampler\.tensor_parallel_size"),
        (lambda: VLLMSampler(engine_kwargs={"max_num_seqs": 8}, max_answers=4), "sets max_num_seqs itself"),
        (lambda: VLLMSampler(tensor_parallel_size=0), "tensor_parallel_size must be at least 1"),
        (lambda: VLLMSampler(top_p=95), "top_p must be above 0 and at most 1"),
        (lambda: VLLMServerSampler("http://localhost:8000", top_k=-1), "top_k must be 0"),
        (lambda: VLLMSampler(engine_kwargs={"logprobs_mode": "raw_logprobs"}), "sets logprobs_mode itself"),
        (lambda: VLLMServerSampler("localhost:8000"), "must look like"),
        (lambda: VLLMServerSampler("http://localhost:port"), "must look like"),
        (lambda: VLLMServerSampler("http://me:word@localhost:8000"), "no password"),
        (lambda: VLLMServerSampler("http://localhost:8000", timeout=0), "positive number of seconds"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llava", {}, "there is none for llava models"),
        ("smolvlm", {"processor_kwargs": {"max_image_size": {"longest_edge": 16}}}, "at 32 pixels only"),
        ("qwen3_vl", {}, "Set mrope_interleaved to true"),
        ("qwen2_5_vl", {"temperature": 2.5}, "and temperature is 2.5"),
        ("qwen2_5_vl", {"val_temperature": 0.001}, "and val_temperature is 0.001"),
    ],
)
def test_what_vllm_cannot_do_is_refused_at_the_start(tiny, with_vllm, kind, options, message):
    with pytest.raises(ConfigError, match=message):
        VLLMSampler().check(make_module(GRPO, tiny(kind), **options))


def test_it_does_not_answer_from_weights_that_may_be_stale(with_vllm):
    with pytest.raises(MMRLError, match=r"within `sampler\.serving"):
        VLLMSampler()(None, [bare_prompt()], Sampling(1, 1.0, 4, 0))


def engine_after(module, steps=2, **options):
    """The stand-in, after a run that validates in two batches at the start and after each step."""
    data = ImageDataModule(mixed_samples(), mixed_samples(), batch_size=4, val_batch_size=2, num_workers=0)
    stand_in = StandIn()
    fit(module, steps, data, callbacks=[stand_in], **options)
    return stand_in.engine


def test_the_engine_gets_its_settings_and_each_version_once_in_bf16_and_sleeps_for_each_update(tiny):
    sampler = VLLMSampler(0.5, top_k=50, top_p=0.95, max_answers=6)
    engine = engine_after(make_module(GRPO, tiny(), sampler=sampler), precision="bf16-mixed")
    assert engine.events == ["sleep 2", "load 0", "sleep 2", "load 1", "sleep 2", "load 2"]
    assert {values.dtype for values in engine.weights.values()} == {torch.bfloat16}
    assert {(each["top_k"], each["top_p"]) for each in engine.settings} == {(50, 0.95)}
    assert (engine.options["gpu_memory_utilization"], engine.options["max_num_seqs"]) == (0.5, 6)


def test_the_rounds_of_dynamic_sampling_share_one_load(tiny):
    class TiesOnText(Checksum):
        def score(self, completion):
            return completion.ids[0] % 2 if completion.sample.images else 1

    module = make_module(DAPO, tiny(), sampler=VLLMSampler(), rewards=[TiesOnText()], group_size=8)
    engine = engine_after(module, 1, limit_val_batches=0)
    assert engine.events == ["sleep 2", "load 0", "sleep 1", "sleep 1"]


def test_a_tensor_parallel_size_that_does_not_divide_the_ranks_is_refused(tiny, with_vllm):
    with pytest.raises(ConfigError, match="must divide the number of ranks, 1, and the model's attention heads"):
        VLLMSampler(tensor_parallel_size=2).check(make_module(GRPO, tiny()))


def test_vllm_on_some_ranks_alone_is_refused(with_vllm):
    ranks = SimpleNamespace(count=2, gather=lambda lacks: [lacks, True])
    with pytest.raises(ConfigError, match=r"installed for some ranks, but not for \[1\]"):
        VLLMSampler().check(SimpleNamespace(ranks=ranks))


def test_the_worker_draws_after_top_p_and_reports_the_logits_from_before_it(monkeypatch):
    class Sampler:  # takes and gives what vLLM's does, and draws the least likely token that is left
        def _sample_random(self, logits, slots, host_slots, positions, top_k, top_p, has_rows, use_fused_sampler):
            if top_p is not None:
                logits[logits < 0] = -torch.inf
            return logits.nan_to_num(neginf=9).argmin(dim=1), logits

    own = SimpleNamespace(model_runner=SimpleNamespace(sampler=Sampler()))
    monkeypatch.setattr(worker, "_reload", lambda *_: None)
    VLLMWorker.mmrl_load(own, [], "0")
    draw = own.model_runner.sampler._sample_random
    for top_p, expected in [(torch.tensor([0.95]), 1), (None, 2)]:
        token, logits = draw(torch.tensor([[2.0, 1.0, -3.0]]), 0, 0, 0, None, top_p, True, use_fused_sampler=False)
        assert (int(token), logits.tolist()) == (expected, [[2.0, 1.0, -3.0]])


def test_top_p_is_refused_if_the_engine_cannot_report_what_came_before_it():
    VLLMSampler()._check_truncation({"logp_before_truncation": False})
    with pytest.raises(ConfigError, match="from after top_k and top_p"):
        VLLMSampler(top_p=0.95)._check_truncation({"logp_before_truncation": False})


def items_of(policy, *samples):
    return [media_items(policy.adapter, prompt, torch.float32) for prompt in prepare(policy, samples)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen2_5_vl", [("video", 8), ("image", 4)]),  # two units of 2 x 2 cells, in one run
        ("qwen3_vl", [("image", 1), ("image", 1), ("image", 4)]),  # a time is written ahead of each unit
        ("smolvlm", [("image", 4)] * 9),  # four frames, four tiles and the whole image
    ],
)
def test_items_fill_the_vision_tokens_with_the_trainers_pixels(tiny, kind, expected):
    policy = make_policy(tiny(kind))
    (prompt,) = prepare(policy, [sample("?", [picture(0)], videos=[clip(0)])])
    items = media_items(policy.adapter, prompt, torch.float32)
    assert [(item.modality, item.length) for item in items] == expected
    filled = [at for item in items for at in range(item.offset, item.offset + item.length)]
    assert filled == prompt.vision_mask.nonzero().flatten().tolist()

    def pixels(inputs):
        return torch.cat([v.flatten() for each in inputs for k, v in each.items() if k.startswith("pixel_values")])

    own = [policy.adapter.media_inputs([medium]) for medium in prompt.media]
    assert torch.equal(pixels(item.pixels for item in items), pixels(own))


def test_a_cache_key_stands_for_the_frames_and_their_pace(tiny):
    clips = [clip(0), clip(0), clip(1), clip(0, interval=2.0)]
    found = items_of(make_policy(tiny()), *(sample(str(n), videos=[each]) for n, each in enumerate(clips)))
    keys = [item.key for (item,) in found]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]
    assert [float(item.layout["second_per_grid_ts"]) for (item,) in found] == pytest.approx([1, 1, 1, 4])


def test_the_pace_gives_back_the_trainers_positions():
    stream, exact = random.Random(0), 0
    for _ in range(500):
        units, step = stream.randint(1, 40), stream.choice([stream.uniform(0.01, 30), stream.randint(1, 99) / 10])
        positions = (torch.arange(units) * step).long().tolist()
        pace = _time_step([7 + at for at in positions])
        off = max(abs(int(unit * pace) - at) for unit, at in enumerate(positions))
        assert off <= 1
        exact += off == 0
        if positions == [int(unit * step) for unit in range(units)]:
            assert off == 0
    assert exact > 490
    assert int(45 * 1.4) == 62  # where the trainer has 63
    assert int(45 * _time_step((torch.arange(46) * 1.4).long().tolist())) == 63


SETTINGS = {"n": 2, "max_tokens": 3, "stop_token_ids": [9], "logit_bias": {8: -100}}
GOOD = ([1, 2, 3], [-1.0, -2.0, -3.0])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply([0, 0, 0], [GOOD, GOOD]), r"other prompt ids than the trainer's \(3 tokens against 2\)"),
        (Reply([0, 0], [GOOD]), "finished 1 of 2"),
        (Reply([0, 0], [GOOD, ([1], [-1.0])]), "finished 1 of 2"),  # aborted
        (Reply([0, 0], [GOOD, ([], [])]), "finished 1 of 2"),
        (Reply([0, 0], [GOOD, ([9], [float("nan")])]), "NaN or infinite"),
        (Reply([0, 0], [GOOD, ([9], [-9999.0])]), "NaN or infinite"),
        (Reply([0, 0], [GOOD, ([8, 9], [-1.0, -1.0])]), "kept for media"),
    ],
)
def test_a_faulty_reply_is_refused(reply, message):
    _check_reply(bare_prompt(), Reply([0, 0], [GOOD, ([9], [-1.0])]), SETTINGS)
    with pytest.raises(MMRLError, match=message):
        _check_reply(bare_prompt(), reply, SETTINGS)


def test_answers_become_rollouts(tiny):
    policy = make_policy(tiny())
    end, (a, b) = int(policy.vocabulary.eos_ids[0]), policy.adapter.tokenizer.encode("ab")
    answers = [([a, b, a], [-1, -2, -3]), ([end], [-4]), ([b, b, end], [-5, -6, -7]), ([a, end], [-8, -9])]
    rollouts = _rollouts(policy, [bare_prompt()] * 2, Sampling(2, 1.0, 3, 0), answers)
    assert rollouts.group.tolist() == [0, 0, 1, 1]
    assert rollouts.texts == ["aba", "", "bb", "a"]
    assert rollouts.lengths.tolist() == [3, 1, 3, 2]
    assert rollouts.truncated.tolist() == [True, False, False, False]
    assert rollouts.sampler_logp.tolist() == [[-1, -2, -3], [-4, 0, 0], [-5, -6, -7], [-8, -9, 0]]


def test_a_rank_that_fails_still_gives_its_shards(tiny):
    with pytest.raises(ZeroDivisionError), sending(make_policy(tiny()), Ranks(), "bfloat16") as weights:
        _ = 1 / (next(weights)[1].dtype != torch.bfloat16)
    assert list(weights) == []


def test_weights_are_held_a_file_at_a_time(monkeypatch):
    monkeypatch.setattr(server, "_FILE_BYTES", 32)
    weights = [(name, torch.ones(size)) for name, size in {"a": 4, "b": 4, "c": 20, "d": 1}.items()]
    assert [list(part) for part in server._in_files(weights)] == [["a", "b"], ["c"], ["d"]]


def test_a_weights_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    sampler = VLLMServerSampler("http://127.0.0.1:8000", str(tmp_path / "file/weights"))
    with pytest.raises(MMRLError, match=r"Set --model\.sampler\.weights_dir"), sampler._folder():
        pass


@contextmanager
def replying(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        thread = Thread(target=own.handle_request)
        thread.start()
        yield f"http://127.0.0.1:{own.server_port}"
        thread.join()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, json.dumps({"detail": "Not Found"}), r"refused /collective_rpc \(404: .*VLLM_SERVER_DEV_MODE=1"),
        (200, "<html>", "gave no usable reply"),
        (200, "{}", "gave no usable reply"),
        (200, "", "gave no usable reply"),
    ],
)
def test_a_server_of_another_kind(status, body, message):
    with replying(status, body) as url, pytest.raises(MMRLError, match=message):
        VLLMServerSampler(url)._call("mmrl_describe")


@pytest.mark.parametrize("listens", [False, True], ids=["down", "silent"])
def test_a_server_that_does_not_answer(listens):
    with socket.create_server(("127.0.0.1", 0)) if listens else socket.socket() as own:
        if not listens:
            own.bind(("127.0.0.1", 0))
        sampler = VLLMServerSampler(f"http://127.0.0.1:{own.getsockname()[1]}/v1", timeout=0.1)
        with pytest.raises(MMRLError, match=r"gave no usable reply .* that it is up"):
            sampler._call("mmrl_describe")


def test_the_engine_follows_averaged_weights_there_and_back_and_ends_asleep(tiny, monkeypatch):
    stand_in, module, gaps = StandIn(), make_module(GRPO, tiny(), sampler=VLLMSampler()), []
    run = VLLMSampler._run

    def comparing(self, requests):
        held = stand_in.engine.weights
        gaps.append(max(float((held[name] - own).abs().max()) for name, own in module.policy.named_weights()))
        return run(self, requests)

    monkeypatch.setattr(VLLMSampler, "_run", comparing)
    data = ImageDataModule(mixed_samples(), mixed_samples(), batch_size=4, shuffle=False, num_workers=0)
    fit(module, 3, data, callbacks=[stand_in, WeightAveraging()], num_sanity_val_steps=0)
    assert gaps == [0] * 6
    assert not stand_in.engine.awake
