"""Loads a policy from its origin, with clear errors."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from mmrl.policy.adapters import ADAPTERS, Adapter
from mmrl.policy.adapters.text import TextAdapter
from mmrl.policy.origin import Checkpoint, Origin, find_origin
from mmrl.policy.paths.choice import choose_path
from mmrl.policy.peft_adapters import PeftAdapter, untie
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.processors import load_processor
from mmrl.policy.stored_weights import has_other_base, is_adapter, misfit, sample_of
from mmrl.policy.trainable import auto_class, load_config, reads_media
from mmrl.scaling.checkpoints import read_checkpoint
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import Sharding
from mmrl.utils.errors import ConfigError, brief, require


def load_adapter(model_name: str | Origin, processor_kwargs: dict[str, Any] | None = None) -> Adapter:
    """Read a model's config and processor. This loads no weights. An ``Origin`` has its own ``processor_kwargs``."""
    origin = _as_origin(model_name, processor_kwargs=processor_kwargs)
    config = load_config(origin)
    processor = load_processor(origin, config, reads_media(config))
    kind = ADAPTERS.get(config.model_type, Adapter) if reads_media(config) else TextAdapter
    adapter = kind(processor, deepcopy(config), origin.processor_kwargs)
    adapter.chat_template_kwargs = origin.chat_template_kwargs
    return adapter


def _as_origin(model_name: str | Origin, **options: Any) -> Origin:
    return model_name if isinstance(model_name, Origin) else find_origin(model_name, **options)


def load_policy(model_name: str | Origin, adapter: Adapter, options: PolicyOptions, dtype: torch.dtype | str) -> Policy:
    """Load the weights."""
    origin = _as_origin(model_name)
    choose_path(adapter, options.share_prefix)
    if origin.model is not None:
        policy = Policy(origin.model.train(), adapter, options)
        return policy.to(dtype) if isinstance(dtype, torch.dtype) else policy
    if options.gradient_checkpointing or (options.lora and options.lora.targets):
        Policy(_with_own_eos(empty_model(origin, adapter.config), origin), adapter, options)  # raises if they cannot be
    model = load_model(origin, adapter.config, dtype)
    if options.lora:
        origin.sample = sample_of(model)
    return Policy(model.train(), adapter, options)


def load_model(origin: Origin, config: Any, dtype: torch.dtype | str) -> Any:
    """The base's weights with each of the origin's changes, as a plain transformers model."""
    if origin.changes and dtype == "auto":
        dtype = torch.float32  # the base's own dtype could round the training away
    try:
        # transformers would swap in kernels from the Hub, and in eval mode it takes those that have no backward.
        model, found = auto_class(config).from_pretrained(
            origin.base,
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
            **origin.hub_options,
            **_kernels(origin),
        )
    except Exception as error:
        also = ", and --model.attn_implementation" if origin.attn_implementation else ""
        raise ConfigError(
            f"Cannot load the weights of {origin.base!r} ({brief(error)}). Check that its weight files are whole{also}."
        ) from error
    if missing := sorted(found["missing_keys"]):  # transformers has filled them with random values
        raise ConfigError(
            f"The files of {origin.base!r} lack {len(missing)} of its weights, such as {missing[0]}. Give a whole "
            "model that save_pretrained or `mmrl export` wrote."
        )
    for change in origin.changes:
        if isinstance(change, Checkpoint):
            _apply_checkpoint(model, change)
        else:
            PeftAdapter.read(change).merge_into(model)
    return model


def _kernels(origin: Origin) -> dict[str, str]:
    return {"attn_implementation": origin.attn_implementation} if origin.attn_implementation else {}


def _apply_checkpoint(model: Any, change: Checkpoint) -> None:
    checkpoint = read_checkpoint(change.path, trained=[], weights_only=change.weights_only)
    has_lora = bool(checkpoint["hyper_parameters"].get("lora"))
    stored = {
        name.removeprefix("policy.model.").replace(".base_layer", ""): values
        for name, values in checkpoint["state_dict"].items()
        if name.startswith("policy.model.") and not is_adapter(name)
    }
    if checkpoint["mmrl"].get("untied"):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
        untie(model.config)
    own = {name: values for name, values in model.state_dict().items() if name in stored or not has_lora}
    difference = misfit(stored, own)
    if has_other_base(checkpoint, sample_of(model) if has_lora else None):
        difference = "its adapters were trained on other weights"
    require(
        difference is None,
        f"The weights of {change.path} do not fit {model.name_or_path!r}: {difference}. "
        "Give the model that it was trained from to `mmrl export --model_name`.",
    )
    model.load_state_dict(stored, strict=False)
    if has_lora:
        PeftAdapter.of_checkpoint(str(change.path), checkpoint).merge_into(model)


def empty_model(origin: Origin, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The model on the meta device."""
    if origin.model is not None:
        weights = origin.model.parameters()
        return deepcopy(
            origin.model, {id(w): nn.Parameter(torch.empty_like(w, dtype=dtype, device="meta")) for w in weights}
        )
    options = {"dtype": dtype, "trust_remote_code": origin.trust_remote_code, **_kernels(origin)}
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(deepcopy(config), **options)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"Cannot build {origin.base!r} ({brief(error)}). Check its config.json, and --model.attn_implementation."
        ) from error


def _with_own_eos(model: Any, origin: Origin) -> Any:
    with suppress(OSError):  # the file is optional
        model.generation_config = GenerationConfig.from_pretrained(origin.base, revision=origin.revision or "main")
    return model


def is_untied(model: Any, config: Any) -> bool:
    """Whether a merged adapter has parted the LM head from the embeddings, to which the base's config ties it."""
    return bool(getattr(config, "tie_word_embeddings", False)) and not model.config.tie_word_embeddings


def load_sharded_policy(
    model_name: str | Origin,
    adapter: Adapter,
    options: PolicyOptions,
    dtype: torch.dtype,
    sharding: Sharding,
    ranks: Ranks,
    frozen: bool,
) -> Policy:
    """Rank 0 alone reads the weights, in their stored dtype, and broadcasts them a tensor at a time."""
    origin, config = _as_origin(model_name), deepcopy(adapter.config)
    model = None if origin.model is None else empty_model(origin, config, dtype)  # before it gets adapters
    with ranks.together():
        source = load_policy(origin, adapter, options, "auto") if ranks.rank == 0 else None
    generation_config, untied = ranks.gather(
        source and (source.model.generation_config, is_untied(source.model, config))
    )[0]  # type: ignore[misc]
    if untied:
        untie(config)
    if model is None:
        model = empty_model(origin, config, dtype)
    model.generation_config = generation_config
    policy = Policy(model.train(), adapter, options)
    if frozen:
        policy.requires_grad_(False)
    sharding.apply(policy, source)
    return policy
