"""A very small Qwen2.5-VL with random weights, and a token for each of the tasks' words."""

from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from .tasks import COUNT, SIDE, vocabulary

_MEDIA = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_WIDTH = 128


def make_tokenizer() -> tf.PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", *vocabulary()])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>")
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", *_MEDIA.values()], special_tokens=True)
    return tokenizer


def save_random_model(folder: Path) -> None:
    tokenizer = make_tokenizer()
    # The real model reads frames in pairs, and a shuffle would then blend digits as well as reorder them.
    sizing = {"temporal_patch_size": 1, "size": {"shortest_edge": SIDE**2, "longest_edge": COUNT * SIDE**2}}
    sizing |= {"image_mean": [0.7] * 3, "image_std": [0.4] * 3}
    tf.Qwen2_5_VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**sizing),
        tokenizer=tokenizer,
        video_processor=tf.Qwen2VLVideoProcessor(**sizing),
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    config = tf.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": _WIDTH,
            "intermediate_size": 2 * _WIDTH,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "max_position_embeddings": 1024,
            "initializer_range": 0.05,
            "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [4, 1, 11]},
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": _WIDTH,
            "temporal_patch_size": 1,
            "window_size": SIDE,
            "fullatt_block_indexes": [],
            "tokens_per_second": 1,
        },
        tie_word_embeddings=False,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _MEDIA.items()},
    )
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
