"""The Qwen families. Each function gives a processor, or for a text-only model a tokenizer, and a config."""

import transformers as tf

from .common import EXPERTS, TEXT_TEMPLATE, THINKING_SWITCH, byte_tokenizer, template, text_config

QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IDS = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
QWEN_TEMPLATE = template(*(f"<|vision_start|><|{media}_pad|><|vision_end|>" for media in ("image", "video")))

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 48}
_DEEPSTACK = {**_VISION, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 24,
    "rope_parameters": {**_ROPE, "mrope_interleaved": True, "partial_rotary_factor": 0.5},
}


def _build(processor_class, config_class, text, vision, tied=False, chat_template=QWEN_TEMPLATE):
    tokenizer = byte_tokenizer(QWEN_TOKENS)
    patch = 16 if processor_class is tf.Qwen3VLProcessor else 14
    sizing = {"patch_size": patch, "size": {"shortest_edge": 4 * patch**2, "longest_edge": 48 * patch**2}}
    if processor_class is tf.Qwen3VLProcessor:
        video = tf.Qwen3VLVideoProcessor(**sizing, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    else:
        video = tf.Qwen2VLVideoProcessor(**sizing)
    processor = processor_class(
        image_processor=tf.Qwen2VLImageProcessor(**sizing, image_mean=video.image_mean, image_std=video.image_std),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=chat_template,
    )
    return processor, config_class(
        text_config=text_config(tokenizer, **{"rope_parameters": dict(_ROPE), **text}),
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch, "initializer_range": 0.1, **vision},
        tie_word_embeddings=tied,
        **dict(zip(QWEN_IDS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:]), strict=True)),
    )


def qwen2_vl():
    return _build(tf.Qwen2VLProcessor, tf.Qwen2VLConfig, {}, {"embed_dim": 32, "hidden_size": 48})


def qwen2_5_vl():
    vision = {**_VISION, "fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
    return _build(tf.Qwen2_5_VLProcessor, tf.Qwen2_5_VLConfig, {}, vision)


def qwen3_vl():
    """Its embeddings are tied, as the smaller real models have them."""
    return _build(tf.Qwen3VLProcessor, tf.Qwen3VLConfig, {"head_dim": 12}, _DEEPSTACK, tied=True)


def qwen3_vl_moe():
    text = {"head_dim": 12, "rope_parameters": {**_ROPE, "mrope_interleaved": True}, **EXPERTS}
    return _build(tf.Qwen3VLProcessor, tf.Qwen3VLMoeConfig, text, _DEEPSTACK)


def _hybrid(config_class, text, tied):
    vision = {**_VISION, "num_position_embeddings": 16}
    return _build(tf.Qwen3VLProcessor, config_class, HYBRID | text, vision, tied, QWEN_TEMPLATE + THINKING_SWITCH)


def qwen3_5():
    return _hybrid(tf.Qwen3_5Config, {}, tied=True)


def qwen3_5_moe():
    return _hybrid(tf.Qwen3_5MoeConfig, {**EXPERTS, "shared_expert_intermediate_size": 16}, tied=False)


def qwen3_moe():
    tokenizer = byte_tokenizer(["<|im_start|>"], chat_template=TEXT_TEMPLATE + THINKING_SWITCH)
    return tokenizer, tf.Qwen3MoeConfig(**text_config(tokenizer, head_dim=12, norm_topk_prob=True, **EXPERTS))
