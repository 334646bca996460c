"""Two checks with real weights: a text-only model learns to add, and a LoRA export gives the trainer's log-probs.

python benchmarks/pretrained.py text lora
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from mmrl.datamodules import ImageDataModule, read_samples
from workloads import DIGITS_PROCESSOR

from mmrl import GRPO, LoRA
from mmrl.cli import main as command

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def text() -> None:
    pairs = [(first, second) for first in range(10, 50) for second in range(1, 10)]
    random.Random(0).shuffle(pairs)
    records = [{"problem": f"What is {a} + {b}? Answer with a number.", "answer": a + b} for a, b in pairs]
    data = ImageDataModule(records[100:], records[:100], batch_size=4, val_batch_size=50, num_workers=0)
    module = GRPO(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        rewards=["NumberAnswer", "Overlong"],
        max_new_tokens=16,
        kl_coef=0.0,
        learning_rate=1e-5,
        freeze_embeddings=True,
    )
    trainer = Trainer(max_steps=20, **QUIET)
    (before,) = trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    (after,) = trainer.validate(module, data, verbose=False)
    for name in ("val/pass@1", "val/truncated"):
        print(f"{name} on 100 held-out sums: {before[name]:.2f} before, {after[name]:.2f} after 20 steps")


def lora() -> None:
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    template = "{{ content }}\nAnswer the question using a single word or phrase."
    data = ImageDataModule("builtin:digits@train", prompt_template=template, batch_size=4, num_workers=0)
    module = GRPO(
        name,
        processor_kwargs=DIGITS_PROCESSOR,
        rewards=["NumberAnswer", "Overlong"],
        max_new_tokens=8,
        kl_coef=0.0,
        learning_rate=2e-4,
        lora=LoRA(rank=8),
    )
    trainer = Trainer(max_steps=4, **QUIET)
    trainer.fit(module, data)
    sample, policy = read_samples("builtin:digits@val")[0], module.policy
    with torch.no_grad():
        rollouts = module.sampler(policy, [module.preparer(sample, sample.images)], module.sampling)
        row = int(rollouts.lengths.argmax())
        ids, trained = (
            each[row][rollouts.completion_mask[row]]
            for each in (rollouts.completion_ids, policy.measure(rollouts).logp)
        )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        checkpoint, folder = Path(scratch, "last.ckpt"), Path(scratch, "adapter")
        trainer.save_checkpoint(checkpoint)
        command(["export", str(checkpoint), str(folder), "--adapter"])
        print(f"The checkpoint has {checkpoint.stat().st_size / 1e6:.0f} MB.")
        processor = AutoProcessor.from_pretrained(folder)
        model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(name, dtype="float32"), folder)
        chat = processor.apply_chat_template(sample.messages, add_generation_prompt=True)
        inputs = processor(text=chat, images=sample.images, return_tensors="pt")
        whole = torch.cat([inputs.pop("input_ids"), ids[None]], dim=1)
        inputs["attention_mask"] = torch.ones_like(whole)

        def gap() -> float:
            logp = model(input_ids=whole, **inputs).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
            return float((logp.gather(1, ids[:, None])[:, 0] - trained).abs().max())

        print(f"PEFT's log-probs differ from the trainer's by at most {gap():.1e}, over {len(ids)} tokens.")
        with model.disable_adapter():
            print(f"Without the adapter they differ by {gap():.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=["text", "lora"])
    for check in parser.parse_args().checks:
        seed_everything(0)
        {"text": text, "lora": lora}[check]()
