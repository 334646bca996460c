"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmrl.policy.routers import find_routers
from mmrl.scaling.buckets import whole_in_buckets
from mmrl.scaling.sharding import local, shard_like
from mmrl.utils.errors import require

_ADAPTER = "default"
_EXPERTS = "experts"


@dataclass
class LoRA:
    """Train low-rank adapters on linear layers, and nothing else. The reference is the model without them.

    Attributes:
        rank: The rank of each adapter.
        alpha: An adapter's output is scaled by alpha / rank.
        targets: The last part of the layers' names, such as q_proj. Default: every linear layer but the LM head.
            Layers of the vision encoder count only if it is not frozen. A mixture of experts' routed experts get
            adapters only if named: experts, or one of their weights, such as experts.down_proj.
    """

    rank: int = 16
    alpha: float = 32.0
    targets: list[str] | None = None

    def __post_init__(self) -> None:
        require(self.rank >= 1 and self.alpha > 0, "LoRA needs a rank of at least 1 and a positive alpha. Try 16, 32.")


def add_adapters(model: Any, lora: LoRA, seed: int) -> None:
    """Put adapters on the targets that would have been trained, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import

    # A router that is a linear layer returns more than its product, which peft's layer cannot add to.
    spared = {model.get_output_embeddings(), *(router.module for router in find_routers(model))}
    layers = {
        name: name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module.weight.requires_grad and module not in spared
    }
    # transformers stacks the weights of a layer's experts, so peft adapts them as parameters and not as modules.
    stacks = {
        name: ".".join(name.split(".")[-2:])
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and weight.requires_grad and name.split(".")[-2:-1] == [_EXPERTS]
    }
    known = dict.fromkeys([*layers.values(), *[_EXPERTS] * bool(stacks), *stacks.values()])
    for target in lora.targets or []:
        require(
            target in known,
            f"LoRA's target {target!r} is not a linear layer that is trained. Choose among {', '.join(known)}.",
        )
    names = [name for name, kind in layers.items() if not lora.targets or kind in lora.targets]
    weights = [name for name, kind in stacks.items() if {_EXPERTS, kind} & set(lora.targets or [])]
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=names, target_parameters=weights or None)  # type: ignore[arg-type]
    # Initialised on the CPU, since each device has its own RNG. peft then moves them.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model, _ADAPTER)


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
    # Sorted, since peft reorders a module's parameters as it runs, and a rank may not have run it yet.
    found = sorted(model.named_parameters(), key=lambda item: item[0])
    weights = {_base_name(name): weight.detach() for name, weight in found if ".lora_" not in name}
    layers = {
        _base_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): layer
        for name, layer in _adapted(model).items()
    }
    # A rank's rows of a linear layer need the same rows of B. Its experts need some columns of every row.
    needed = (
        factor[_ADAPTER].weight.detach()
        for name, weight in weights.items()
        if name in layers
        for factor in (layers[name].lora_A, layers[name].lora_B)[: weight.ndim - 1]
    )
    factors = whole_in_buckets((local(factor), factor) for factor in needed)

    def own_rows(name: str) -> Tensor:
        rows = local(weights[name])
        if layer := layers.get(name):
            down = next(factors).float()
            add: Any = torch.baddbmm if rows.ndim == 3 else torch.addmm
            if rows.ndim == 3:
                left, right = _own_experts(layer, next(factors), down, weights[name])
            else:
                left, right = local(layer.lora_B[_ADAPTER].weight.detach()), down
            with torch.autocast(down.device.type, enabled=False):
                rows = add(rows.to(down), left.to(down), right.to(down), alpha=layer.scaling[_ADAPTER]).to(rows.dtype)
        return rows.to(dtype or rows.dtype)

    merged = whole_in_buckets((own_rows(name), weight) for name, weight in weights.items())
    yield from zip(weights, merged, strict=True)


def _base_name(name: str) -> str:
    return name.replace(".base_layer", "")


def _own_experts(layer: Any, up: Tensor, down: Tensor, stack: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of each expert that this rank holds, from peft's matrices for all of them."""
    down = local(shard_like(down.unflatten(0, (len(stack), -1)), stack))
    up = local(shard_like(up.unflatten(1, (-1, len(stack))).permute(2, 0, 1).contiguous(), stack))
    # Without that swap, peft takes the stack for [expert, in, out].
    return (up, down) if getattr(layer, "_did_swap_in_out_features", False) else (down.mT, up.mT)
