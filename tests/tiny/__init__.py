"""Real model and processor classes at a tiny size, with random weights. A model's kind is its ``model_type``.

Imports here are relative, since scripts use this folder beside an mmrl that is not the checkout's.
"""

import torch
import transformers as tf

from . import others, qwen
from .common import byte_tokenizer
from .qwen import QWEN_IDS, QWEN_TEMPLATE, QWEN_TOKENS

__all__ = ["QWEN_IDS", "QWEN_TEMPLATE", "QWEN_TOKENS", "byte_tokenizer", "save_tiny_model"]

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "smolvlm"]  # most tests run on these alone
OTHER_MODELS = ["llava"]  # without an adapter
PACKED_FAMILIES = [*FAMILIES, "qwen3_vl_moe", "qwen2_vl", "internvl", "llava_onevision", "glm4v"]
PADDED_FAMILIES = ["qwen3_5", "qwen3_5_moe", "gemma3"]
ALL_FAMILIES = PACKED_FAMILIES + PADDED_FAMILIES
VIDEO_FAMILIES = [kind for kind in ALL_FAMILIES if kind != "gemma3"]
TEXT_MODELS = ["llama", "qwen3_moe"]


def save_tiny_model(kind, folder):
    processor, config = getattr(qwen if kind.startswith("qwen") else others, kind)()
    auto_class = tf.AutoModelForCausalLM if kind in TEXT_MODELS else tf.AutoModelForImageTextToText
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        if kind == "gemma3":  # it starts as zeros, which would make every image the same
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.15)
    tokenizer = getattr(processor, "tokenizer", processor)
    # Sampling defaults like those that some Qwen checkpoints ship, which mmrl must ignore.
    model.generation_config = tf.GenerationConfig(
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id], do_sample=True, top_k=1, repetition_penalty=1.5
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
