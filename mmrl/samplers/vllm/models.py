"""Where vLLM's models differ from transformers': the settings that they take for granted, and their weights' names."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from mmrl.policy.adapters import Adapter
from mmrl.policy.adapters.gemma import Gemma3Adapter
from mmrl.policy.adapters.grid import GridAdapter
from mmrl.policy.adapters.internvl import InternVLAdapter
from mmrl.policy.adapters.llava_onevision import LlavaOnevisionAdapter
from mmrl.policy.adapters.qwen import Qwen35Adapter
from mmrl.policy.adapters.smolvlm import SmolVLMAdapter
from mmrl.policy.adapters.tiles import TileAdapter

# transformers renames or fuses these models' weights as it loads them, and vLLM reads that form too.
_READ_AS_CONVERTED = ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text")
_TOWER = "model.vision_tower."


def obstacle(adapter: Adapter) -> str | None:
    """Why vLLM cannot run this model as the trainer does, and what to do instead."""
    config, text = adapter.config, adapter.config.get_text_config()
    if adapter.reads_media and not isinstance(adapter, GridAdapter | TileAdapter | SmolVLMAdapter | Gemma3Adapter):
        return (
            f"The vLLM samplers need an adapter whose media they can send, and there is none for {config.model_type} "
            "models. Use a family that docs/vllm.md lists"
        )
    if text.model_type not in _READ_AS_CONVERTED and get_checkpoint_conversion_mapping(text.model_type):
        return (
            f"transformers renames or fuses the weights of {text.model_type} models as it loads them, and vLLM "
            "expects them as they are stored. Use a family that docs/vllm.md lists"
        )
    if isinstance(adapter, Qwen35Adapter) and not text.rope_parameters.get("mrope_interleaved"):
        return (
            "vLLM would give this model other positions than transformers does. Set mrope_interleaved to true in the "
            "rope_parameters of its config.json"
        )
    if isinstance(adapter, SmolVLMAdapter | InternVLAdapter):
        sides = config.vision_config.image_size
        side, name = (sides, "max_image_size") if isinstance(adapter, SmolVLMAdapter) else (sides[0], "size")
        if adapter.tile != side:
            return (
                f"vLLM reads this model's tiles at {side} pixels only, and {name} is {adapter.tile}. "
                "Take it out of --model.processor_kwargs"
            )
    for name, assumed in _assumed(adapter).items():
        if (found := getattr(config, name)) != assumed:
            return f"This model's {name} is {found}, and vLLM can sample it only with {assumed}. Change its config.json"
    return None


def _assumed(adapter: Adapter) -> dict[str, Any]:
    if isinstance(adapter, InternVLAdapter):
        return {"vision_feature_layer": -1, "vision_feature_select_strategy": "default"}
    if isinstance(adapter, LlavaOnevisionAdapter):
        return {"vision_feature_layer": -1, "vision_aspect_ratio": "anyres_max_9"}
    return {}


def as_vllm_reads(config: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The weights, from transformers' names and shapes in memory to those of vLLM's loader."""
    kind = config.model_type
    for name, values in weights:
        if kind == "qwen3_vl_moe" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            yield name, values.mT  # as this family's checkpoints store them
        elif kind in ("gemma3", "llava_onevision") and name.startswith(_TOWER):
            within = name.removeprefix(_TOWER)
            # LLaVA reads the encoder's states from before these, so vLLM does not build them.
            if kind == "gemma3" or not within.startswith(("post_layernorm.", "head.")):
                yield f"{_TOWER}vision_model.{within}", values
        else:
            yield name, values
