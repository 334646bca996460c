"""Tiny teachers, and an oracle for what they score."""

import shutil
from dataclasses import replace

import torch
from mmrl.datamodules import ImageDataModule
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from mmrl import Distill
from tests.helpers import Checksum, fit, mixed_samples


def save_teacher(source, folder, seed=1, **text):
    """A model of the same family with other weights, and optionally other sizes."""
    config = AutoConfig.from_pretrained(shutil.copytree(source, folder, dirs_exist_ok=True))
    config.get_text_config().update(text)
    auto_class = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        auto_class.from_config(config).save_pretrained(folder)
    return str(folder)


def records(**columns):
    """The mixed samples. Each column is a list of four values."""
    samples = enumerate(mixed_samples())
    return [replace(each, columns={name: values[n] for name, values in columns.items()}) for n, each in samples]


def data(samples=None, **options):
    samples = samples or records()
    return ImageDataModule(samples, batch_size=len(samples), shuffle=False, num_workers=0, **options)


def build(model, cls=Distill, **options):
    torch.manual_seed(0)
    defaults = {"rewards": [Checksum()], "group_size": 2, "max_new_tokens": 5, "learning_rate": 1e-3}
    return cls(model, **{**defaults, "max_grad_norm": None, **options})


def distil(model, steps=1, samples=None, **options):
    return fit(build(model, **options), steps, data(samples))


def plain_logp(folder, messages, images, completion, banned, temperature=1.0, **processor_kwargs):
    """The model's own forward on its own processor's output. Gives each token's whole distribution."""
    processor = AutoProcessor.from_pretrained(folder, **processor_kwargs)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {"add_special_tokens": not text.startswith(processor.tokenizer.bos_token or "\0"), "return_tensors": "pt"}
    inputs = dict(processor(text=[text], images=[images] if images else None, **options))
    for name in {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"} & inputs.keys():
        rest = completion if name == "input_ids" else torch.full_like(completion, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], rest[None]], dim=1)
    logits = model(**inputs).logits[0, -len(completion) - 1 : -1, : len(processor.tokenizer)].detach() / temperature
    return logits.index_fill(1, banned[banned < logits.shape[1]], -1e9).log_softmax(dim=1)


def rows_of(rollouts):
    """Each completion's row, sample and ids."""
    for row, (index, length) in enumerate(zip(rollouts.group.tolist(), rollouts.lengths.tolist(), strict=True)):
        yield row, rollouts.prompts[index].sample, rollouts.completion_ids[row, :length]
