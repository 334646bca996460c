"""Qwen's models at their real sizes, with no download.

python -m tests.shapes 3B FOLDER    # with random weights, made on a GPU if there is one
"""

import sys

import torch
import transformers as tf

from tests.tiny import QWEN_IDS, QWEN_TEMPLATE, QWEN_TOKENS, byte_tokenizer
from tests.tiny.common import THINKING_SWITCH

_TEXT = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_VISION = ("depth", "hidden_size", "intermediate_size", "num_heads")
# Qwen2.5-VL: the language model, the vision encoder, and the rows of the embedding.
# "small" has heads as wide as the real ones.
SHAPES = {
    "small": ((512, 256, 3, 4, 2), (2, 160, 64, 2), 1024),
    "3B": ((2048, 11008, 36, 16, 2), (32, 1280, 3420, 16), 151936),
    "7B": ((3584, 18944, 28, 28, 4), (32, 1280, 3420, 16), 152064),
    "32B": ((5120, 27648, 64, 40, 8), (32, 1280, 3456, 16), 152064),
}
_SPARE_ROWS = 271  # of the 3B model's embedding, beyond its tokenizer
_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_HYBRID = {"rope_parameters": {**_ROPE, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}, "head_dim": 256}
# The config class, the language model, the rows of the embedding, and what else differs from the class's defaults.
LATER_SHAPES = {
    "Qwen3-VL-8B": ("Qwen3VLConfig", (4096, 12288, 36, 32, 8), 151936, {}),
    "Qwen3-VL-30B-A3B": ("Qwen3VLMoeConfig", (2048, 6144, 48, 32, 4), 151936, _EXPERTS),
    "Qwen3.5-9B": ("Qwen3_5Config", (4096, 12288, 32, 16, 4), 248320, _HYBRID),
}


def save_shape(size, folder, weights=False):
    """Write a config and a processor. Text takes a token for each byte."""
    config = (_later if size in LATER_SHAPES else _qwen25)(size, folder)
    config.save_pretrained(folder)
    if weights:
        with torch.random.fork_rng(), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            torch.manual_seed(0)
            tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def _later(size, folder):
    config_class, text, rows, more = LATER_SHAPES[size]
    tokenizer = byte_tokenizer(QWEN_TOKENS, size=rows - _SPARE_ROWS)
    tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24}),
        tokenizer=tokenizer,
        video_processor=tf.Qwen3VLVideoProcessor(),
        chat_template=QWEN_TEMPLATE + THINKING_SWITCH,
    ).save_pretrained(folder)
    return getattr(tf, config_class)(
        text_config={
            **dict(zip(_TEXT, text, strict=True)),
            "eos_token_id": tokenizer.eos_token_id,
            "vocab_size": rows,
            "max_position_embeddings": 262144,
            "head_dim": 128,
            "rope_parameters": dict(_ROPE),
            **more,
        },
        vision_config={"out_hidden_size": text[0]},
        tie_word_embeddings=False,
        **dict(zip(QWEN_IDS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:]), strict=True)),
    )


def _qwen25(size, folder):
    text, vision, rows = SHAPES[size]
    tokenizer = byte_tokenizer(QWEN_TOKENS, size=min(rows, SHAPES["3B"][2]) - _SPARE_ROWS)  # the sizes share theirs
    sizing = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    tf.Qwen2_5_VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**sizing),
        tokenizer=tokenizer,
        video_processor=tf.Qwen2VLVideoProcessor(**sizing),
        chat_template=QWEN_TEMPLATE,
    ).save_pretrained(folder)
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return tf.Qwen2_5_VLConfig(
        text_config={
            **dict(zip(_TEXT, text, strict=True)),
            **ends,
            "vocab_size": rows,
            "max_position_embeddings": 128000,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        },
        vision_config={
            **dict(zip(_VISION, vision, strict=True)),
            "out_hidden_size": text[0],
            "fullatt_block_indexes": sorted(range(vision[0] - 1, 0, -8)),
            "tokens_per_second": 2,
        },
        tie_word_embeddings=size in ("small", "3B"),
        **dict(zip(QWEN_IDS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:]), strict=True)),
    )


if __name__ == "__main__":
    save_shape(*sys.argv[1:], weights=True)
