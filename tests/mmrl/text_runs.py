"""Short runs of a text-only model, which are the quickest way to a checkpoint."""

from dataclasses import replace

import torch
from mmrl.datamodules import ImageDataModule

from mmrl import SFT
from mmrl.records.sample import Response
from tests.helpers import fit, make_module, sample

IDS = torch.arange(40, 52)[None]


def text_data():
    samples = [replace(sample(f"Say {word}"), responses=[Response(word)]) for word in ("up", "down")]
    return ImageDataModule(samples, batch_size=2, shuffle=False, num_workers=0)


def new_module(cls, model_name, **options):
    options = {"learning_rate": 0.02, "max_new_tokens": 3} | options
    return cls(model_name, **options) if cls is SFT else make_module(cls, model_name, **options)


def train(cls, model_name, path, **options):
    """The module after one update, which it has saved."""
    module = new_module(cls, model_name, **options)
    fit(module, data=text_data())
    module.trainer.save_checkpoint(path)
    return module


@torch.no_grad()
def log_probs(model):
    """Of a transformers model, or of a module's, by the model's own forward."""
    if hasattr(model, "policy"):
        model = model.policy.model
    return model.eval()(input_ids=IDS).logits.log_softmax(-1)


def assert_same_model(found, expected):
    torch.testing.assert_close(log_probs(found), log_probs(expected), atol=1e-4, rtol=0)
