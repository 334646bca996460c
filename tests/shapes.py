"""Qwen2.5-VL at its real sizes, with no download.

python -m tests.shapes 3B FOLDER    # with random weights, made on a GPU if there is one
"""

import sys

import torch
import transformers as tf

from tests.tiny import QWEN_IDS, QWEN_TEMPLATE, QWEN_TOKENS, byte_tokenizer

_TEXT = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_VISION = ("depth", "hidden_size", "intermediate_size", "num_heads")
# The language model, the vision encoder, and the rows of the embedding. "small" has heads as wide as the real ones.
SHAPES = {
    "small": ((512, 256, 3, 4, 2), (2, 160, 64, 2), 1024),
    "3B": ((2048, 11008, 36, 16, 2), (32, 1280, 3420, 16), 151936),
    "7B": ((3584, 18944, 28, 28, 4), (32, 1280, 3420, 16), 152064),
    "32B": ((5120, 27648, 64, 40, 8), (32, 1280, 3456, 16), 152064),
}
_SPARE_ROWS = 271  # of the 3B model's embedding, beyond its tokenizer


def save_shape(size, folder, weights=False):
    """Write a config and a processor. Text takes a token for each byte."""
    text, vision, rows = SHAPES[size]
    tokenizer = byte_tokenizer(QWEN_TOKENS, size=rows - _SPARE_ROWS)
    sizing = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    tf.Qwen2_5_VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**sizing),
        tokenizer=tokenizer,
        video_processor=tf.Qwen2VLVideoProcessor(**sizing),
        chat_template=QWEN_TEMPLATE,
    ).save_pretrained(folder)
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = tf.Qwen2_5_VLConfig(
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
    config.save_pretrained(folder)
    if weights:
        with torch.random.fork_rng(), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            torch.manual_seed(0)
            tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_shape(*sys.argv[1:], weights=True)
