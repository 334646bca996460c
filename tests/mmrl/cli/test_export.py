import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmrl import GRPO, LoRA
from tests.helpers import fit, make_module
from tests.mmrl.policy.oracle import Oracle

SMALL_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}


@pytest.mark.parametrize("lora", [None, LoRA(4)])
def test_an_export_loads_in_plain_transformers_and_gives_the_trained_log_probs(family, lora, mmrl, tmp_path):
    processor = SMALL_TILES if "smolvlm" in family else None
    module = make_module(GRPO, family, lora=lora, freeze_vision=False, processor_kwargs=processor, learning_rate=1e-2)
    (rollouts,) = fit(module).rollouts
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert mmrl("export", tmp_path / "a.ckpt", tmp_path / "out")[0] == 0
    trained, oracle = module.policy.measure(rollouts).logp, Oracle(tmp_path / "out")
    assert (trained - rollouts.old_logp).abs().max() > 0.1
    oracle.assert_matches(rollouts, {"logp": trained}, module.policy.vocabulary.banned_ids)
    assert oracle.model.generation_config.eos_token_id == module.policy.model.generation_config.eos_token_id
    assert oracle.processor.chat_template == module.policy.adapter.processor.chat_template
    assert oracle.model.config.get_text_config()._attn_implementation == "sdpa"
    reopened = GRPO.load_from_checkpoint(tmp_path / "a.ckpt")
    assert torch.equal(reopened.policy.measure(rollouts).logp, trained)


def test_an_export_in_bf16_and_what_is_rejected(project, mmrl):
    mmrl("fit", "--config", "run.yaml", "--model.lora.rank", "2")
    checkpoint = "runs/version_0/checkpoints/last.ckpt"
    assert mmrl("export", checkpoint, "out", "--dtype", "bfloat16")[0] == 0
    assert AutoModelForImageTextToText.from_pretrained("out").dtype == torch.bfloat16
    before = set(project.iterdir())
    for words, message in [
        ([checkpoint, "out"], "is not an empty folder"),
        (["run.yaml", "new"], "checkpoint run.yaml"),
    ]:
        status, printed = mmrl("export", *words)
        assert (status, message in printed) == (1, True)
    assert set(project.iterdir()) == before
