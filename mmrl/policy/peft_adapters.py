"""LoRA adapters in PEFT's format: read from a folder or a checkpoint, merged into a model, and written out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from mmrl.policy.origin import PeftFolder
from mmrl.policy.stored_weights import is_adapter
from mmrl.utils.errors import ConfigError, brief, require

_PREFIX = "base_model.model."
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
# With any of these, an adapter is more than scale * B @ A on the base's own weights.
_VARIANTS = ("alpha_pattern", "alora_invocation_tokens", "layer_replication", "rank_pattern", "use_rslora")


@dataclass
class PeftAdapter:
    """PEFT's ``LoraConfig`` and its tensors, by the names that they have on disk."""

    name: str
    config: Any
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, folder: PeftFolder) -> "PeftAdapter":
        from peft import LoraConfig, load_peft_weights  # slow to import

        try:
            config = LoraConfig.from_pretrained(folder.name, revision=folder.revision)
            return cls(folder.name, config, load_peft_weights(folder.name, device="cpu", revision=folder.revision))
        except Exception as error:
            raise ConfigError(
                f"Cannot read the adapter {folder.name!r} ({type(error).__name__}). Check that its "
                "adapter_model.safetensors is there, and whole."
            ) from error

    @classmethod
    def of_checkpoint(cls, name: str, checkpoint: Mapping[str, Any]) -> "PeftAdapter":
        lora = checkpoint["hyper_parameters"]["lora"]
        weights = {
            _PREFIX + key.removeprefix("policy.model.").replace(".default.", "."): values
            for key, values in checkpoint["state_dict"].items()
            if is_adapter(key)
        }
        return cls(name, _config(lora["rank"], lora["alpha"], weights, checkpoint["mmrl"].get("lora_stacks")), weights)

    @property
    def layers(self) -> list[str]:
        """The model's modules that it adapts."""
        return _layers(self.weights)

    def merge_into(self, model: Any) -> None:
        """Add it to the model's own weights."""
        from peft import PeftModel, set_peft_model_state_dict

        tied = _tied(model)
        try:
            with torch.random.fork_rng(devices=[]):
                wrapped = PeftModel(model, self.config)
            found: Any = set_peft_model_state_dict(wrapped, dict(self.weights))
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._misfit(model, brief(error)) from error
        if wrong := [*found.unexpected_keys, *filter(is_adapter, found.missing_keys)]:
            raise self._misfit(model, f"only one of them has {wrong[0]}")
        head = model.get_output_embeddings()
        if tied and any(hasattr(each, "base_layer") for each in (head, model.get_input_embeddings())):
            head = getattr(head, "base_layer", head)  # or else merging into either would change both
            head.weight = nn.Parameter(head.weight.detach().clone())
        wrapped.merge_and_unload()
        vars(model).pop("peft_config", None)
        if tied and not _tied(model):
            untie(model.config)

    def _misfit(self, model: Any, cause: str) -> ConfigError:
        return ConfigError(
            f"The adapter {self.name!r} does not fit {model.name_or_path!r} ({cause}). Check that this is the model "
            "that it was trained from."
        )

    def save(self, folder: Path, base: str, revision: str | None, dtype: torch.dtype | None, task: str | None) -> None:
        """Write the two files that PEFT and vLLM read."""
        config = replace(self.config, base_model_name_or_path=base, revision=revision, task_type=task)
        config.save_pretrained(str(folder))
        weights = {name: values.to(dtype or values.dtype).contiguous() for name, values in self.weights.items()}
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def _tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def untie(config: Any) -> None:
    """Have the LM head keep weights of its own."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def _layers(weights: Mapping[str, Tensor]) -> list[str]:
    names = (key.removeprefix(_PREFIX).removesuffix(_DOWN) for key in weights if key.endswith(_DOWN))
    return sorted({name.replace(".base_layer", "") for name in names})


def _config(rank: int, alpha: float, weights: Mapping[str, Tensor], stacks: Sequence[str] | None) -> Any:
    """``stacks`` are the experts' weights, which PEFT adapts as parameters."""
    from peft import LoraConfig

    modules = [name for name in _layers(weights) if not (stacks and name.endswith(".experts"))]
    options: dict[str, Any] = {"r": rank, "lora_alpha": int(alpha) if alpha == int(alpha) else alpha}
    return LoraConfig(
        **options, target_modules=modules, target_parameters=list(stacks or []) or None, inference_mode=True
    )


def stacked(adapters: Sequence[PeftAdapter], fix: str) -> PeftAdapter:
    """One adapter that does what these do together. Its rank is the sum of theirs, in every layer, as vLLM needs."""
    if len(adapters) == 1:
        return adapters[0]
    stacks = {frozenset(each.config.target_parameters) for each in adapters if each.config.target_parameters}
    require(len(stacks) <= 1, f"The run and its starting point adapt different weights of the experts. {fix}")
    for each in adapters:
        plain = isinstance(each.config.init_lora_weights, bool) or each.config.init_lora_weights == "gaussian"
        plain &= all(key.endswith((_DOWN, _UP)) for key in each.weights)
        require(
            plain and not any(getattr(each.config, name, None) for name in _VARIANTS),
            f"The run started from {each.name}, which is more than plain LoRA. {fix}",
        )
    weights = {}
    for layer in {key.removesuffix(_DOWN) for each in adapters for key in each.weights if key.endswith(_DOWN)}:
        factors = [_factors(each, layer) for each in adapters]
        like = next(filter(None, factors))
        zeros = [[x.new_zeros(len(x), each.config.r, x.shape[2]) for x in like] for each in adapters]
        downs, ups = zip(*(own or empty for own, empty in zip(factors, zeros, strict=True)), strict=True)
        weights[layer + _DOWN], weights[layer + _UP] = torch.cat(downs, 1).flatten(0, 1), torch.cat(ups, 1).flatten(1)
    rank = sum(each.config.r for each in adapters)
    return PeftAdapter(adapters[-1].name, _config(rank, rank, weights, sorted(set().union(*stacks))), weights)


def _factors(adapter: PeftAdapter, layer: str) -> tuple[Tensor, Tensor] | None:
    """A as [expert, rank, in], and B, scaled, as [out, rank, expert]. A linear layer is one expert."""
    if layer + _DOWN not in adapter.weights:
        return None
    rank, down, up = adapter.config.r, adapter.weights[layer + _DOWN].float(), adapter.weights[layer + _UP].float()
    return down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)) * adapter.config.lora_alpha / rank
