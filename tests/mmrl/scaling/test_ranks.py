"""Real processes, with FSDP and DDP over gloo, against one rank."""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.helpers import make_policy
from tests.mmrl.scaling.launch import run_scenarios
from tests.mmrl.scaling.scenarios import METHODS, SCENARIOS, TIMEOUT_MINUTES, VARIANTS, run
from tests.mmrl.teachers.models import save_teacher
from tests.tiny import FAMILIES


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in [*FAMILIES, "qwen2_vl", "qwen3_5_moe"]:
        (folder / kind).symlink_to(tiny(kind))
    save_many_experts(tiny("qwen3_vl_moe"), folder / "many_experts")
    save_teacher(tiny(), folder / "teacher")
    return folder


def save_many_experts(source, folder):
    """So many that some get no token, and an odd number. They are transposed, as in Qwen3-VL-MoE's published files."""
    config = AutoConfig.from_pretrained(shutil.copytree(source, folder))
    config.text_config.num_experts = 33
    config.save_pretrained(folder)
    torch.manual_seed(0)
    weights = AutoModelForImageTextToText.from_config(config).state_dict()
    stored = {name: each.mT.contiguous() if ".experts." in name else each for name, each in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {count: tmp_path_factory.mktemp(f"ranks{count}") for count in (1, 2, 4)}


@pytest.fixture(scope="module")
def one(models, folders):
    return cache(lambda name: run(name, lambda kind: str(models / kind), folders[1]))


@pytest.fixture(scope="module")
def two(models, folders, one):
    one("saves")
    shutil.copy(folders[1] / "saves.ckpt", folders[2] / "given.ckpt")
    return run_scenarios(
        [name for name in SCENARIOS if name not in ("unbroken", "offload", "over all nodes")], 1, 2, models, folders[2]
    )


@pytest.fixture(scope="module")
def two_nodes(models, folders, two):
    shutil.copytree(folders[2] / "saves.ckpt", folders[4] / "given.ckpt")
    return run_scenarios(
        [*METHODS, "trained encoder", "over all nodes", "shared engine", "resumes"], 2, 2, models, folders[4]
    )


def assert_same_run(results, expected, steps=slice(None)):
    for found in results:
        torch.testing.assert_close(found["weights"], expected["weights"], atol=1e-5, rtol=0)
        for row, wanted in zip(found["metrics"], expected["metrics"][steps], strict=True):
            names = [name for name in wanted if not name.startswith("time/")]
            assert {name: row[name] for name in names} == pytest.approx(
                {n: wanted[n] for n in names}, abs=1e-4, rel=1e-3
            )


@pytest.mark.parametrize("name", [*METHODS, *VARIANTS])
def test_two_ranks_give_the_weights_and_metrics_of_one(name, one, two, models):
    assert_same_run(two[name], one(name))
    start = dict(make_policy(str(models / SCENARIOS[name].get("kind", "qwen2_5_vl"))).named_weights())
    assert max((start[key] - value).abs().max() for key, value in one(name)["weights"].items()) > 1e-3
    assert len(set(one(name)["lengths"][0])) > 1
    assert "val/pass@1" in one(name)["metrics"][-1]


@pytest.mark.parametrize("name", [*METHODS, "trained encoder", "over all nodes", "shared engine"])
def test_so_do_two_nodes_of_two_ranks(name, one, two_nodes):
    assert_same_run(two_nodes[name], one(name))


def test_a_rank_whose_groups_tie_takes_over_completions_with_their_pixels(one, two, two_nodes):
    for results in (two["trained encoder"], two_nodes["trained encoder"]):
        trained = [found["trained"] for found in results]
        assert sorted(name for own in trained for name in own) == sorted(one("trained encoder")["trained"])
        assert trained[0]
        assert all(name.endswith("?") for name in trained[0])  # it drew completions to text alone


def test_some_experts_get_no_token_on_one_rank_and_each_holds_half_of_them(one, two):
    (first,), (second,) = (found["chosen"] for found in two["experts"])
    assert any(set(first[step]) ^ set(second[step]) for step in first)
    assert {"train/router_loss", "train/experts/max_load", "train/experts/idle"} <= set(one("experts")["metrics"][0])
    halves = {key: size / 2 for key, size in one("experts")["bytes"].items()}
    assert [found["bytes"] for found in two["experts"]] == [pytest.approx(halves, rel=0.04)] * 2


@pytest.mark.parametrize("name", ["teachers", "moving average"])
def test_each_rank_holds_half_of_a_teacher(name, one, two):
    assert [found["bytes"]["teachers"] / one(name)["bytes"]["teachers"] for found in two[name]] == pytest.approx(
        [0.5] * 2, rel=0.04
    )


@pytest.mark.parametrize(("name", "whole"), [("resumes average", "moving average"), ("resumes critic", "critic")])
def test_a_sharded_moving_average_or_critic_resumes_on_two_ranks_and_on_one(one, two, models, folders, name, whole):
    assert_same_run([*two[name], run(name, lambda kind: str(models / kind), folders[2])], one(whole), slice(2, None))


def test_the_episodes_of_two_ranks_differ_in_their_turns(two):
    assert all(1 < row["train/turns"] < 3 for row in two["episodes"][0]["metrics"])


def test_sft_validates_its_loss_on_two_ranks(one, two):
    losses = [found["metrics"][-1]["val/loss"] for found in two["sft"]]
    assert losses == pytest.approx([one("sft")["metrics"][-1]["val/loss"]] * 2, abs=1e-5)


def test_each_rank_holds_its_share_of_the_weights_and_the_optimiser(one, two, two_nodes):
    whole = one("PEPO")["bytes"]
    assert min(whole[key] for key in ("policy", "optimizer", "reference")) > 0
    for found in (*two["PEPO"], *two_nodes["PEPO"]):  # each node has a copy
        assert found["bytes"] == pytest.approx({key: size / 2 for key, size in whole.items()}, rel=0.01)
    for found in two_nodes["over all nodes"]:
        assert found["bytes"] == pytest.approx({key: size / 4 for key, size in whole.items()}, rel=0.02)
    assert [found["bytes"]["reference"] for found in two["lora"]] == [0, 0]


@pytest.mark.parametrize("name", ["bf16-mixed", "bf16-true"])
def test_bf16_trains_under_fsdp(name, two):
    found = two[name][0]
    assert {value.dtype for value in found["weights"].values()} == {torch.bfloat16 if "true" in name else torch.float32}
    assert all(row["train/grad_norm"] > 0 and row["train/sampler_gap"] < 0.1 for row in found["metrics"])


def test_the_reference_is_held_in_bf16_under_mixed_precision(two):
    for found in two["bf16-mixed"]:
        assert found["bytes"]["reference"] == found["bytes"]["policy"] / 2
        assert found["metrics"][0]["train/kl"] < 1e-6  # it computes what the policy does


def test_the_timeout_reaches_every_group(two_nodes):
    for name, groups in (("GRPO", 3), ("over all nodes", 2)):
        assert [found["timeouts"] for found in two_nodes[name]] == [[TIMEOUT_MINUTES] * groups] * 4


def test_reference_old_policy_and_signal_passes_hold_one_whole_layer(two):
    for found in two["uneven passes"]:
        (most,) = found["gathered"]
        assert most["measuring"] == 1 < most["sampling"]  # the next block is still on its way


def test_so_do_sampling_and_validation_without_gathered_weights(two):
    for found in two["second round"]:
        (most,) = found["gathered"]
        assert most["sampling"] == most["validating"] == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bad record", "'Broken 7.'"),
        *[(name, "ZeroDivisionError") for name in ("bad reward", "bad reward, shared engine", "bad pass")],
    ],
)
def test_an_error_on_one_rank_stops_both_with_its_cause(name, cause, two):
    first, second = (found["error"] for found in two[name])
    assert cause in second
    assert first == f"Rank 1 stopped the run: {second}"


def test_a_checkpoint_opens_on_another_number_of_ranks(one, two, two_nodes, folders):
    shutil.copytree(folders[2] / "saves.ckpt", folders[1] / "given.ckpt")
    # From one rank to two, from two to four, and from two to one.
    assert_same_run([*two["resumes"], *two_nodes["resumes"], one("resumes")], one("unbroken"), slice(2, None))


def test_a_controller_resumes_with_its_state_under_fsdp(one, two):
    assert [row["train/stare/positive_weight"] for row in one("stare")["metrics"][:3]] == pytest.approx([1.2, 1.3, 1.4])
    assert all(row["train/stare/tokens"] > 0 for row in one("stare")["metrics"])
    assert_same_run(two["resumes stare"], one("stare"), slice(2, None))


def test_each_ranks_batch_in_flight_is_resumed(one, two):
    assert [row["train/staleness"] for row in one("ahead")["metrics"][:3]] == [0, 1, 1]
    assert_same_run(two["resumes ahead"], one("ahead"), slice(2, None))


@pytest.mark.parametrize("name", ["saves", "saves lora"])
def test_a_sharded_checkpoint_exports(name, two, folders, mmrl, tmp_path):
    assert (folders[2] / f"{name}.ckpt").is_dir()
    assert mmrl("export", folders[2] / f"{name}.ckpt", tmp_path / "out")[0] == 0
    exported = dict(AutoModelForImageTextToText.from_pretrained(tmp_path / "out").named_parameters())
    torch.testing.assert_close(exported, two[name][0]["weights"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_fsdp_over_nccl_gives_the_weights_of_one_gpu(tiny, models, tmp_path):
    names, devices = [*METHODS, "trained encoder", "lora", "offload"], min(2, torch.cuda.device_count())
    exact = {"TEST_ACCELERATOR": "cuda", "NVIDIA_TF32_OVERRIDE": "0"}
    found = run_scenarios([*names, "bf16-mixed", "bf16-true"], 1, devices, models, tmp_path, **exact)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name in names:
            expected = run(name, tiny, tmp_path, "cuda")["weights"]
            torch.testing.assert_close(found[name][0]["weights"], expected, atol=1e-4, rtol=0)
    assert all(found[name][0]["metrics"][-1]["train/sampler_gap"] < 0.1 for name in ("bf16-mixed", "bf16-true"))
