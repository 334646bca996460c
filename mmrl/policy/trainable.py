"""Reads a model's config, and refuses a model that cannot be trained before any weights load."""

import inspect
import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from mmrl.policy.origin import Checkpoint, Origin
from mmrl.utils.errors import ConfigError, brief

_EXAMPLE = "such as Qwen/Qwen2.5-VL-3B-Instruct"
_CLASSES: dict[Any, Any] = {
    AutoModelForImageTextToText: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
}
_CACHES = {"cache", "past_key_values", "cache_params"}
_OTHER_HEAD = re.compile(r"For(\w*Classification|QuestionAnswering|Retrieval|MultipleChoice)$")


def load_config(origin: Origin) -> Any:
    """The config of a model that mmrl can train."""
    config = _read_config(origin) if origin.model is None else origin.model.config
    if reason := _refusal(config, origin):
        raise ConfigError(
            f"{origin.base or 'The loaded model'!r} cannot be trained: {reason}. Set --model.model_name to an "
            f"unquantised vision-language model or causal language model, {_EXAMPLE}."
        )
    return config


def auto_class(config: Any) -> Any:
    """The class of transformers that loads this model with its LM head, if any does."""
    own_code = getattr(config, "auto_map", None) or {}
    return next((auto for auto, known in _CLASSES.items() if type(config) in known or auto.__name__ in own_code), None)


def reads_media(config: Any) -> bool:
    """Whether it has a vision encoder. Models with their own code often call themselves causal LMs all the same."""
    own_code = getattr(config, "auto_map", None) or {}
    return auto_class(config) is AutoModelForImageTextToText or "AutoProcessor" in own_code


def _read_config(origin: Origin) -> Any:
    try:
        return AutoConfig.from_pretrained(origin.base, **origin.hub_options)
    except Exception as error:  # the Hub client has errors of many kinds, with no common base
        fix = f"Set --model.model_name to a model folder or a Hub id, {_EXAMPLE}."
        if origin.changes and isinstance(origin.changes[0], Checkpoint):
            fix = (
                f"{origin.name} was trained from it. If it has moved, give the new place to `mmrl export --model_name`."
            )
        elif origin.changes:
            fix = f"{origin.name} was trained from it. Correct base_model_name_or_path in its adapter_config.json."
        if "trust_remote_code" in str(error) and not origin.trust_remote_code:
            cause, fix = (
                "it needs code of its own to run",
                "If you trust that code, set --model.trust_remote_code true.",
            )
        elif Path(origin.base).is_dir():
            cause = f"the folder has no config.json that transformers can read ({brief(error)})"
        else:
            wanted = f"model at revision {origin.revision!r}" if origin.revision else "model"
            cause = f"there is no such folder, and the Hugging Face Hub has no such {wanted} or cannot be reached"
            fix += " For a private or gated model, run `hf auth login` first."
        raise ConfigError(f"Cannot load the model {origin.base!r}: {cause}. {fix}") from error


def _refusal(config: Any, origin: Origin) -> str | None:
    kind, auto = config.model_type, auto_class(config)
    if config.is_encoder_decoder:
        return f"{kind} is an encoder-decoder model, and mmrl trains decoders"
    if auto is None:
        return f"transformers has no {kind} model that generates text"
    text = config.get_text_config()
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return f"this {kind} model is an encoder, whose tokens see the ones after them"
    built = (config.architectures or [""])[0] if origin.model is None else type(origin.model).__name__
    if _OTHER_HEAD.search(built) or (origin.model is not None and origin.model.get_output_embeddings() is None):
        return f"it is a {built}, which has no LM head"
    if quantised := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else type(quantised).__name__
        return f"its weights are quantised ({method}), and take no gradient"
    if type(config) in _CLASSES[auto]:
        forward = _CLASSES[auto][type(config)].forward
        if _CACHES.isdisjoint(inspect.signature(forward).parameters):
            return f"{kind} models keep no cache of earlier tokens, which sampling needs"
    kernels = [str(getattr(each, "_attn_implementation", None)) for each in (config, text)]
    if origin.model is None and not origin.attn_implementation and any("/" in each for each in kernels):
        return "its config.json names attention code on the Hub, which runs only if --model.attn_implementation does"
    return None
