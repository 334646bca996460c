"""Loads processors and models by name, with clear errors."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ImageProcessingMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from mmrl.policy.adapters import ADAPTERS, Adapter, FamilyAdapter
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import Sharding
from mmrl.utils.errors import ConfigError, brief, require, suggestion

_EXAMPLE = "such as Qwen/Qwen2.5-VL-3B-Instruct"
# Frames are sampled before the processor, so these settings would do nothing.
_FRAME_SETTINGS = ("do_sample_frames", "fps", "max_frames", "min_frames", "num_frames")
# Checkpoints that were saved with transformers of early 2025, such as Video-R1's, name these.
_REMOVED_IMAGE_PROCESSORS = ("Qwen2_5_VLImageProcessor", "Qwen2_5_VLImageProcessorFast")


def load_adapter(model_name: str, processor_kwargs: Mapping[str, Any] | None = None) -> Adapter:
    """Read a model's config and processor. This loads no weights."""
    try:
        config = AutoConfig.from_pretrained(model_name)
    except Exception as error:  # the Hub client has errors of many kinds, with no common base
        if Path(model_name).is_dir():
            cause = f"the folder has no config.json that transformers can read ({brief(error)})"
        else:
            cause = "there is no such folder, and the Hugging Face Hub has no such model or cannot be reached"
        raise ConfigError(
            f"Cannot load the model {model_name!r}: {cause}. Set --model.model_name to a model folder or a Hub id, "
            f"{_EXAMPLE}. For a private or gated model, run `hf auth login` first."
        ) from error
    require(
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder,
        f"{model_name!r} is a {config.model_type} model, not a decoder that reads images and text. "
        f"Set --model.model_name to a vision-language model, {_EXAMPLE}.",
    )
    try:
        # A copy, since Qwen's processors write into the size that they are given.
        processor = _load_processor(model_name, config, deepcopy(dict(processor_kwargs or {})))
    except Exception as error:
        raise ConfigError(
            f"Cannot load the processor of {model_name!r} ({brief(error)}). "
            "Check --model.processor_kwargs, and that the processor's files were saved with the model."
        ) from error
    require(
        hasattr(processor, "image_processor") and bool(getattr(processor, "chat_template", None)),
        f"{model_name!r} lacks an image processor or a chat template. Use the model's instruction-tuned version, "
        "or give a template as chat_template in --model.processor_kwargs.",
    )
    _check_processor_kwargs(processor, processor_kwargs or {})
    if "max_pixels" in _settings(processor.image_processor):
        _keep_pixel_limits(processor, processor_kwargs or {})
    return ADAPTERS.get(config.model_type, Adapter)(processor, config, processor_kwargs or {})


def _load_processor(model_name: str, config: Any, settings: dict[str, Any]) -> Any:
    try:
        named = ImageProcessingMixin.get_image_processor_dict(model_name)[0].get("image_processor_type")
    except OSError:  # AutoProcessor says what is missing
        named = None
    if named not in _REMOVED_IMAGE_PROCESSORS:
        return AutoProcessor.from_pretrained(model_name, **settings)
    # Given the config, which AutoProcessor does not hand on, each part falls back on the class for this type of model.
    processor_class: Any = PROCESSOR_MAPPING[type(config)]
    return processor_class.from_pretrained(model_name, config=config, **settings)


def _settings(part: Any) -> set[str]:
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _keep_pixel_limits(processor: Any, given: Mapping[str, Any]) -> None:
    """Qwen2.5-VL's files hold min_pixels and max_pixels, which transformers would let override a given size."""
    size = given.get("size")
    if not isinstance(size, Mapping):
        return
    processor.tokenizer.init_kwargs.pop("size", None)  # it got the overridden one, and would hand it to every call
    for part in filter(None, (processor.image_processor, getattr(processor, "video_processor", None))):
        for edge, alias in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            pixels = given.get(alias) or size.get(edge) or part.size.get(edge)
            require(pixels is not None, f"size has no {edge}, a number of pixels. Add it in --model.processor_kwargs.")
            part.size[edge] = pixels


def _check_processor_kwargs(processor: Any, given: Mapping[str, Any]) -> None:
    """transformers accepts any keyword here and ignores those it does not know."""
    known = {"backend", "chat_template", *inspect.signature(type(processor)).parameters}
    known |= _settings(processor.image_processor) | _settings(getattr(processor, "video_processor", None))
    for name in given:
        require(
            name not in _FRAME_SETTINGS,
            f"{name} has no effect in --model.processor_kwargs. Choose frames with --data.num_frames or --data.fps.",
        )
        require(
            name in known,
            f"{type(processor).__name__} has no setting {name!r}.{suggestion(name, known)} "
            "Correct it or take it out of --model.processor_kwargs.",
        )


def load_policy(model_name: str, adapter: Adapter, options: PolicyOptions, dtype: torch.dtype | str) -> Policy:
    """Load the weights."""
    require(
        not options.share_prefix or isinstance(adapter, FamilyAdapter),
        f"share_prefix needs an adapter, and there is none for {adapter.config.model_type} models "
        f"(only for {', '.join(ADAPTERS)}). Leave --model.share_prefix unset to take the plain path.",
    )
    try:
        # transformers would swap in kernels from the Hub, and in eval mode it takes those that have no backward.
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            model_name, dtype=dtype, use_kernels=False, output_loading_info=True
        )
    except Exception as error:
        raise ConfigError(
            f"Cannot load the weights of {model_name!r} ({brief(error)}). Check that its weight files are whole."
        ) from error
    model, found = loaded
    if missing := sorted(found["missing_keys"]):  # transformers has filled them with random values
        raise ConfigError(
            f"The files of {model_name!r} lack {len(missing)} of its weights, such as {missing[0]}. Give a whole model "
            "that save_pretrained or `mmrl export` wrote."
        )
    return Policy(model.train(), adapter, options)


def load_sharded_policy(
    model_name: str,
    adapter: Adapter,
    options: PolicyOptions,
    dtype: torch.dtype,
    sharding: Sharding,
    ranks: Ranks,
    frozen: bool,
) -> Policy:
    """Rank 0 alone reads the weights, in their stored dtype, and broadcasts them a tensor at a time."""
    with ranks.together():
        source = load_policy(model_name, adapter, options, "auto") if ranks.rank == 0 else None
    generation_config = ranks.gather(source and source.model.generation_config)[0]
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(deepcopy(adapter.config), dtype=dtype)
    model.generation_config = generation_config
    policy = Policy(model.train(), adapter, options)
    if frozen:
        policy.requires_grad_(False)
    sharding.apply(policy, source)
    return policy
