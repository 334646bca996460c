"""Which weights a checkpoint holds, and whether they fit a model. With LoRA it leaves out the frozen ones."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

_SAMPLED = 16
_ROUNDING = 2**-6  # a few units in the last place of bf16


def is_adapter(name: str) -> bool:
    """Whether this is the name of a LoRA adapter's weight."""
    return ".lora_" in name


def frozen_names(module: nn.Module) -> set[str]:
    """The weights that a LoRA checkpoint leaves out."""
    weights = module.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if not weight.requires_grad and not is_adapter(name)}


def misfit(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    """The first difference between a checkpoint's weights and a model's, if there is one."""
    for name in sorted(stored.keys() | own.keys()):
        if name not in stored or name not in own:
            return f"only the {'checkpoint' if name in stored else 'model'} has {name}"
        if stored[name].shape != own[name].shape:
            return f"{name} is {list(stored[name].shape)} in the checkpoint and {list(own[name].shape)} in the model"
    return None


@torch.no_grad()
def sample_of(model: nn.Module) -> Float[Tensor, "weight value"]:
    """A few values of each weight, by which a LoRA checkpoint knows its base in any dtype."""
    weights = [weight.flatten() for _, weight in sorted(model.named_parameters()) if weight.numel() >= _SAMPLED]
    return torch.stack([each[:: len(each) // _SAMPLED][:_SAMPLED].float() for each in weights])


def has_other_base(checkpoint: Mapping[str, Any], sample: Tensor | None) -> bool:
    """Whether its adapters were trained on other weights than those of this sample, beyond rounding."""
    stored = checkpoint["mmrl"].get("origin", {}).get("sample")
    if stored is None or sample is None:
        return False
    stored, sample = stored.cpu(), sample.cpu()
    if stored.shape != sample.shape:
        return True
    return bool(((stored - sample).abs() > _ROUNDING * stored.abs().amax(dim=1, keepdim=True)).any())
