"""Whole runs on a GPU: each family of methods, against the CPU or in bf16. A fallback warns, and so fails these."""

import shutil

import pytest
from transformers import GenerationConfig

from mmrl import Speedups, Teacher, modules
from mmrl.objectives import RouterLoss
from mmrl.samplers import NativeSampler
from tests.helpers import fit, make_module, relative_error
from tests.mmrl import talker
from tests.test_second_device import EPISODES, runs, train

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The speed-up")]

EAGER = Speedups(compile=False)


@pytest.mark.parametrize("run", runs())
def test_a_method_gives_the_cpus_gradients(tiny, tmp_path, run):
    model = talker.save_talker(tiny(runs()[run][0]), tmp_path)
    for found, expected in zip(train("cuda:0", model, run, speedups=EAGER), train("cpu", model, run), strict=True):
        assert relative_error(found, expected) < 1e-3


@pytest.fixture(scope="module")
def brief(small, tmp_path_factory):
    """The small model, with many EOS tokens, so that its turns end."""
    folder = shutil.copytree(small, tmp_path_factory.mktemp("brief"), dirs_exist_ok=True)
    config = GenerationConfig.from_pretrained(folder)
    config.eos_token_id = list(range(0, 256, 9))
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (modules.GRPO, {}),
        (modules.StepPO, {"speedups": EAGER}),
        (modules.Distill, {"teacher": Teacher(hint="Go."), "speedups": EAGER}),
    ],
    ids=["compiled", "a critic", "a teacher"],
)
def test_episodes_in_bf16(brief, method, options):
    module = make_module(method, brief, **{**EPISODES, "max_new_tokens": 200, **options})
    seen = fit(module, 2, accelerator="cuda", devices=1, precision="bf16-mixed")
    assert all(gradient.any() for gradient in seen.gradients)
    assert all(metrics["train/turns"] > 1 and metrics["train/sampler_gap"] < 0.05 for metrics in seen.metrics)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3"])
@pytest.mark.filterwarnings("default:The speed-up")  # heads of this size are not for flash attention
def test_other_families_in_bf16(tiny, kind):
    experts = {"sampler": NativeSampler(replay_routing=True), "loss_terms": [RouterLoss()]} if "moe" in kind else {}
    module = make_module(modules.GRPO, tiny(kind), speedups=EAGER, **experts)
    seen = fit(module, 2, accelerator="cuda", devices=1, precision="bf16-mixed")
    assert all(gradient.any() for gradient in seen.gradients)
    assert max(metrics["train/sampler_gap"] for metrics in seen.metrics) < 0.05
