"""One small adapter for each model family, by transformers' ``model_type``."""

from mmrl.policy.adapters.base import Adapter
from mmrl.policy.adapters.family import FamilyAdapter
from mmrl.policy.adapters.gemma import Gemma3Adapter
from mmrl.policy.adapters.glm4v import GLM4VAdapter
from mmrl.policy.adapters.grid import GridAdapter
from mmrl.policy.adapters.internvl import InternVLAdapter
from mmrl.policy.adapters.llava_onevision import LlavaOnevisionAdapter
from mmrl.policy.adapters.qwen import Qwen3Adapter, Qwen25Adapter, Qwen35Adapter
from mmrl.policy.adapters.smolvlm import SmolVLMAdapter

__all__ = ["ADAPTERS", "Adapter", "FamilyAdapter"]

ADAPTERS: dict[str, type[Adapter]] = {
    "qwen2_5_vl": Qwen25Adapter,
    "qwen3_vl": Qwen3Adapter,
    "qwen3_vl_moe": Qwen3Adapter,
    "qwen2_vl": GridAdapter,
    "qwen3_5": Qwen35Adapter,
    "qwen3_5_moe": Qwen35Adapter,
    "glm4v": GLM4VAdapter,
    "internvl": InternVLAdapter,
    "llava_onevision": LlavaOnevisionAdapter,
    "gemma3": Gemma3Adapter,
    "smolvlm": SmolVLMAdapter,
    "idefics3": SmolVLMAdapter,  # the first SmolVLM
}
