import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image

from mmrl.policy.loading import load_adapter
from tests.datamodules.clips import write_clip
from tests.helpers import make_policy, picture, prepare, sample
from tests.mmrl.pages.reading import MARKUP, read_page


@pytest.fixture
def explain(project, mmrl, tiny):
    def run(*words, kind="qwen2_5_vl", prompt="What is it?"):
        files = ["--out", "pages/out.html", "--json", "out.json", "--max_new_tokens", 5]
        status, printed = mmrl("explain", "--model", tiny(kind), "--prompt", prompt, *files, *words)
        assert status == 0, printed
        return read_page(project / "pages/out.html"), json.loads((project / "out.json").read_text())

    return run


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_video_gets_every_signal_and_every_methods_credit(explain, project, kind):
    write_clip(project / "clip.mp4")
    page, found = explain("--video", "clip.mp4", "--num_frames", 10, "--completion", "It is 12.", kind=kind)
    assert "".join(found["tokens"]) == "It is 12."
    assert (len(page.find("img")), page.find("figcaption")[-1].text) == (10, "2.9 s")
    columns = {**found["signals"], **found["credit"]}
    assert list(columns) == ["entropy", "visual", "temporal", "PEPO", "VideoKTR", "VPPO", "PGPO"]
    for row, (name, values) in zip(page.find(".row"), columns.items(), strict=True):
        assert min(values) < max(values), name
        assert [token.text for token in row.find(".t")] == found["tokens"]
        low, high = min(values) if name in found["credit"] else 0, max(*values, 0.05)
        shades = [max(-1, (value - low) / (high - low)) for value in values]
        assert [token.style("--s") for token in row.find(".t")] == pytest.approx(shades, abs=0.006)
    count = len(found["tokens"])
    assert [sum(columns[name]) for name in ("PEPO", "PGPO")] == pytest.approx([count, count])
    assert sum(columns["VPPO"]) == -(-2 * count // 5)


def test_entropy_and_visual_dependence_are_those_of_the_models_own_forward(explain, tiny):
    _, found = explain("--image", "0.png", "--completion", "A cat.", kind="smolvlm")
    policy = make_policy(tiny("smolvlm"), share_prefix=False).eval()
    prompts = prepare(policy, [sample("What is it?", [image]) for image in (picture(0), Image.new("RGB", (64, 64)))])
    ids = torch.tensor(policy.adapter.tokenizer.encode("A cat."))
    with torch.no_grad():
        logits = [policy.model(**policy.adapter.model_inputs(prompt, ids)).logits for prompt in prompts]
        p, q = (policy.vocabulary(each[0, -len(ids) - 1 : -1], torch.ones_like(ids).bool(), 1) for each in logits)
    fall = (p - q)[range(len(ids)), ids]
    assert fall.abs().max() > 0.01
    assert found["signals"]["entropy"] == pytest.approx((-p.exp() * p).sum(1).tolist(), rel=1e-4)
    assert found["signals"]["visual"] == pytest.approx(fall.tolist(), abs=1e-4)
    assert found["signals"]["temporal"] == [0] * len(ids)


def test_the_models_own_completion_is_the_same_each_time(explain):
    (page, first), (_, second) = (explain("--image", "0.png", "--image", "1.png") for _ in range(2))
    assert first == second
    assert (len(first["tokens"]), len(page.find("img"))) == (5, 2)
    assert "truncated at the limit" in page.text


def test_markup_stays_text_and_characters_stay_whole(explain, tiny):
    completion, end = f"{MARKUP}\n猫😀", load_adapter(tiny()).tokenizer.eos_token
    page, found = explain("--image", "0.png", "--completion", completion + end, prompt=MARKUP)
    assert page.find(".question")[0].text == MARKUP
    assert {row.text for row in page.find(".tokens")} == {completion + end} == {"".join(found["tokens"])}
    assert {token.text for token in page.find(".special")} == {end}


def test_a_model_without_an_adapter_gets_every_measure(explain):
    page, found = explain("--image", "0.png", kind="llava")
    assert any(found["signals"]["visual"])
    assert list(found["credit"]) == ["PEPO", "VideoKTR", "VPPO", "PGPO"]
    assert "Not measured" not in page.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "either --image or --video"),
        ("--image 0.png --video 0.png", "either --image or --video"),
        ("--image none.png", "--image 'none.png' does not exist"),
        ("--image run.yaml", "'run.yaml' cannot be read"),
        ("--video run.yaml", "the video 'run.yaml'"),
        ("--video 0.png --num_frames 0", "--num_frames must be at least 1"),
        ("--image 0.png --num_frames 4", "no effect without --video"),
        ("--image 0.png --prompt=", "--prompt is not set"),
        ("--image 0.png --prompt two words", "in quotes"),
        ("--image 0.png --prompt <image><image>", "2 <image> mark(s), but the command gives 1"),
        ("--image 0.png --completion=", "--completion is empty"),
        ("--image 0.png --completion <|image_pad|>", "a reserved media token"),
        ("--image 0.png --out 0.png", "--out and --image are both 0.png"),
        ("--image 0.png --json out.html", "--json and --out are both"),
        ("--image 0.png --out .", "is a folder"),
        ("--image 0.png --out 1.png/page.html --max_new_tokens 1", "Cannot write 1.png/page.html"),
        ("--image 0.png --model .", "Set --model to a model folder"),
        ("--image 0.png --model last.ckpt", "Cannot read the checkpoint last.ckpt"),
        ("--image 0.png --processor_kwargs [", "must be a map"),
        ("--image 0.png --max_new_tokens 9999999", "do not fit the model's context"),
        ("--image 0.png --device cdua", "--device cdua cannot be used"),
        ("--image 0.png --compleshon x", "Did you mean --completion?"),
    ],
)
def test_bad_input_gets_one_line(project, mmrl, tiny, words, message):
    (project / "last.ckpt").touch()
    status, printed = mmrl("explain", "--model", tiny(), "--prompt", "?", "--out", "out.html", *words.split())
    assert (status, (project / "out.html").exists()) == (1, False)
    assert printed.splitlines()[-1].startswith("mmrl: error: ")
    assert message in printed.splitlines()[-1]


def test_help_imports_no_heavy_library():
    words = [sys.executable, "-X", "importtime", "-m", "mmrl", "explain", "--help"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "--completion" in done.stdout) == (0, True)
    assert not re.search(r"\| +(torch|lightning|transformers|numpy)$", done.stderr, re.MULTILINE)
