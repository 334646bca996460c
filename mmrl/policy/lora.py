"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmrl.scaling.buckets import whole_in_buckets
from mmrl.scaling.sharding import local
from mmrl.utils.errors import require

_ADAPTER = "default"


@dataclass
class LoRA:
    """Train low-rank adapters on linear layers, and nothing else. The reference is the model without them.

    Attributes:
        rank: The rank of each adapter.
        alpha: An adapter's output is scaled by alpha / rank.
        targets: The last part of the layers' names, such as q_proj. Default: every linear layer but the LM head.
            Layers of the vision encoder count only if it is not frozen.
    """

    rank: int = 16
    alpha: float = 32.0
    targets: list[str] | None = None

    def __post_init__(self) -> None:
        require(self.rank >= 1 and self.alpha > 0, "LoRA needs a rank of at least 1 and a positive alpha. Try 16, 32.")


def add_adapters(model: Any, lora: LoRA, seed: int) -> None:
    """Put adapters on the linear layers that would have been trained, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import

    head = model.get_output_embeddings()
    layers = {
        name: name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module.weight.requires_grad and module is not head
    }
    for target in lora.targets or []:
        require(
            target in layers.values(),
            f"LoRA's target {target!r} is not a linear layer that is trained. "
            f"Choose among {', '.join(dict.fromkeys(layers.values()))}.",
        )
    names = [name for name, kind in layers.items() if not lora.targets or kind in lora.targets]
    # Initialised on the CPU, since each device has its own RNG. peft then moves them.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=names), model, _ADAPTER)  # type: ignore[arg-type]


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Run the base model. peft's own switch also changes which weights need a gradient, which FSDP cannot follow."""
    layers = _adapted(model).values()
    for layer in layers:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1)


def merged_weights(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """The full weights under the base model's names, a bucket at a time. Every rank must exhaust this.

    Each rank merges its own rows and casts them to ``dtype``, if given, before they are gathered. An adapter is added
    to a copy of its weight, since adding and then removing it in bf16 would not give the base back.
    """
    adapted = _adapted(model)
    weights = {name: weight.detach() for name, weight in model.named_parameters() if ".lora_" not in name}
    layers = {name: adapted[owner] for name in weights if (owner := name.removesuffix(".base_layer.weight")) in adapted}
    down_weights = (layer.lora_A[_ADAPTER].weight.detach() for layer in layers.values())
    downs = whole_in_buckets((local(weight), weight) for weight in down_weights)

    def own_rows(name: str) -> Tensor:
        rows = local(weights[name])
        if name in layers:
            down, up = next(downs).float(), local(layers[name].lora_B[_ADAPTER].weight.detach())
            with torch.autocast(down.device.type, enabled=False):
                summed = torch.addmm(rows.to(down), up.to(down), down, alpha=layers[name].scaling[_ADAPTER])
            rows = summed.to(rows.dtype)
        return rows.to(dtype or rows.dtype)

    merged = whole_in_buckets((own_rows(name), weight) for name, weight in weights.items())
    for name, values in zip(weights, merged, strict=True):
        yield name.replace(".base_layer.", "."), values
