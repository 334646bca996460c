import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, modeling_utils

from mmrl import GRPO
from mmrl.policy.loading import load_adapter
from mmrl.utils.errors import ConfigError, RecordError
from tests.helpers import clip, fit, make_module, make_policy, picture, prepare, random_answers, sample
from tests.mmrl.policy.oracle import Oracle


def test_a_model_without_an_adapter_takes_the_plain_path_and_rejects_the_other(tiny):
    assert not make_policy(tiny("llava")).path.shares_prefix
    with pytest.raises(ConfigError, match="share_prefix needs an adapter"):
        make_policy(tiny("llava"), share_prefix=True)


def test_truncated_weights_are_named(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    Path(tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigError, match="Cannot load the weights"):
        make_policy(str(tmp_path))


def test_a_missing_weight_is_never_made_up(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    weights = load_file(Path(tiny(), "model.safetensors"))
    save_file({k: v for k, v in weights.items() if "layers.1.mlp.up" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lack 1 of its weights, such as .*layers\.1\.mlp\.up_proj"):
        make_policy(str(tmp_path))


def test_processor_settings_take_effect_and_unknown_ones_are_rejected(tiny):
    def vision_tokens(kind, **settings):
        return int(
            load_adapter(tiny(kind), settings).prepare(sample("?", [None]), [picture(0, 112, 112)]).vision_mask.sum()
        )

    assert vision_tokens("smolvlm") == 5 * 4
    assert vision_tokens("smolvlm", do_image_splitting=False) == 4
    assert vision_tokens("smolvlm", do_image_splitting=False, max_image_size={"longest_edge": 16}) == 1
    assert vision_tokens("qwen2_5_vl") == 9
    assert vision_tokens("qwen2_5_vl", max_pixels=4 * 28 * 28) == 4
    with pytest.raises(ConfigError, match=r"no setting 'do_image_spliting'\. Did you mean do_image_splitting\?"):
        vision_tokens("smolvlm", do_image_spliting=False)
    with pytest.raises(ConfigError, match="fps has no effect"):
        vision_tokens("qwen2_5_vl", fps=1)


def test_a_control_token_in_the_text_is_rejected(family):
    adapter = load_adapter(family)
    assert len(adapter.control_tokens) >= 4
    for token in set(adapter.control_tokens) - {"<image>", "<video>"}:  # these two may be meant as text
        with pytest.raises(RecordError, match="keeps for media"):
            adapter.prepare(sample(f"a {token} b"), [])


def test_a_dot_is_enlarged_and_a_strip_is_rejected_by_name(tiny):
    adapter = load_adapter(tiny())
    assert adapter.prepare(sample("dot", [None]), [picture(0, 1, 1)]).vision_mask.sum() == 1
    with pytest.raises(RecordError, match=r"record 'strip'.*aspect ratio.*2 x 900"):
        adapter.prepare(sample("strip", [None]), [picture(0, 2, 900)])


def test_a_given_size_wins_over_the_pixel_limits_in_qwens_own_files(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").unlink()
    published = {"min_pixels": 3136, "max_pixels": 12845056, "image_processor_type": "Qwen2VLImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(published))
    settings = {"size": {"shortest_edge": 16 * 28**2, "longest_edge": 25 * 28**2}}
    adapter = load_adapter(str(tmp_path), settings)
    adapter.processor.save_pretrained(tmp_path / "export")
    adapter.config.save_pretrained(tmp_path / "export")
    for each in (adapter, load_adapter(str(tmp_path / "export"))):
        prompts = [each.prepare(sample("?", [None]), [picture(0, side, side)]) for side in (56, 280)]
        assert [int(prompt.vision_mask.sum()) for prompt in prompts] == [16, 25]
    assert adapter.processor.video_processor.size["longest_edge"] == settings["size"]["longest_edge"] == 25 * 28**2
    with pytest.raises(ConfigError, match="size has no shortest_edge"):
        load_adapter(tiny("qwen3_vl"), {"size": {"longest_edge": 4096}})


def test_a_tile_may_end_in_part_of_a_patch_as_in_smolvlm2_at_2b(tiny):
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 35}}
    policy = make_policy(tiny("smolvlm"), settings)
    rollouts = random_answers(prepare(policy, [sample("?", [picture(0)])]), [[3, 2]])
    assert rollouts.prompts[0].vision_mask.sum() == 4
    scores = {"logp": policy.measure(rollouts).logp}
    Oracle(tiny("smolvlm"), **settings).assert_matches(rollouts, scores, policy.vocabulary.banned_ids)
    with pytest.raises(ConfigError, match="multiple of 16"):
        load_adapter(tiny("smolvlm"), {"max_image_size": {"longest_edge": 40}})


def test_no_kernel_from_the_hub_is_swapped_in(tiny, monkeypatch):
    swapped = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(modeling_utils, "kernelize", lambda model, **_: swapped.append(model))
    policy = make_policy(tiny())
    policy.measure(random_answers(prepare(policy, [sample("?")]), [[2]]))  # a change of mode would swap them in too
    assert not swapped
    assert not policy.model.use_kernels


def test_a_folder_that_names_qwens_removed_image_processor_trains_and_exports(tiny, mmrl, tmp_path):
    def with_image_processor(name):
        folder = shutil.copytree(tiny(), tmp_path / name, ignore=shutil.ignore_patterns("processor_config.json"))
        published = {"min_pixels": 3136, "max_pixels": 9 * 28**2, "image_mean": [0.1, 0.2, 0.3]}
        named = {"image_processor_type": name, "processor_class": "Qwen2_5_VLProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(published | named))
        return folder

    def inputs(processor):
        media = {"images": [picture(0, 280, 280)], "videos": [clip(0).frames]}
        return dict(processor(text="<|image_pad|><|video_pad|>", **media, return_tensors="pt"))

    old, current = map(with_image_processor, ["Qwen2_5_VLImageProcessor", "Qwen2VLImageProcessor"])
    files = {path: path.read_bytes() for path in old.iterdir()}
    module = make_module(GRPO, str(old), processor_kwargs={"max_pixels": 4 * 28**2})
    fit(module)
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert mmrl("export", tmp_path / "a.ckpt", tmp_path / "out")[0] == 0
    assert {path: path.read_bytes() for path in old.iterdir()} == files
    expected = inputs(load_adapter(str(current), {"max_pixels": 4 * 28**2}).processor)
    assert expected["image_grid_thw"].tolist() == [[1, 4, 4]]
    for processor in (module.policy.adapter.processor, AutoProcessor.from_pretrained(tmp_path / "out")):
        torch.testing.assert_close(inputs(processor), expected, atol=0, rtol=0)
