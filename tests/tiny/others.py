"""The families other than Qwen. Each function gives a processor, or for a text-only model a tokenizer, and a config."""

import transformers as tf

from .common import TEXT_TEMPLATE, VISION, byte_tokenizer, template, text_config

_BOS = {"bos_token": "<bos>", "add_bos_token": True}  # the template writes one too, and a prompt must not get both
# Like LLaVA-OneVision's, it writes a turn's images, then its videos, then its text.
_MEDIA_FIRST = template("<image>", "<video>").replace(
    "message.content",
    "(message.content | rejectattr('type', 'eq', 'text') | sort(attribute='type')) "
    "+ (message.content | selectattr('type', 'eq', 'text') | list)",
)


def smolvlm():
    special = ["<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
    tokenizer = byte_tokenizer(special + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    sizing = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = tf.SmolVLMProcessor(
        image_processor=tf.SmolVLMImageProcessor(**sizing),
        tokenizer=tokenizer,
        video_processor=tf.SmolVLMVideoProcessor(**sizing),
        image_seq_len=4,
        chat_template=template("<image>"),
    )
    return processor, tf.SmolVLMConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=VISION,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )


def llava():
    tokenizer = byte_tokenizer(["<|im_start|>", "<image>"])
    processor = tf.LlavaProcessor(
        image_processor=tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        tokenizer=tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    return processor, tf.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={**VISION, "model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )


def llava_onevision():
    """As in the real model, patches do not fill a tile, an odd number span it, and large grids are scaled down."""
    tokenizer = byte_tokenizer(["<|im_start|>", "<image>", "<video>"])
    size = {"height": 26, "width": 26}
    grids = [[26 * rows, 26 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
    features = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = tf.LlavaOnevisionProcessor(
        image_processor=tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids, **colours),
        tokenizer=tokenizer,
        video_processor=tf.LlavaOnevisionVideoProcessor(size=size, **colours),
        num_image_tokens=9,
        chat_template=_MEDIA_FIRST,
        **features,
    )
    return processor, tf.LlavaOnevisionConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config={**VISION, "model_type": "siglip_vision_model", "image_size": 26, "vision_use_head": False},
        image_grid_pinpoints=grids,
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        **features,
    )


def internvl():
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = byte_tokenizer(["<|im_start|>"], extra_special_tokens=named)
    size = {"height": 32, "width": 32}
    processor = tf.InternVLProcessor(
        image_processor=tf.GotOcr2ImageProcessor(size=size, max_patches=4),
        tokenizer=tokenizer,
        video_processor=tf.InternVLVideoProcessor(size=size),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>", "<video>"),
    )
    return processor, tf.InternVLConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config={**VISION, "image_size": [32, 32], "patch_size": [8, 8], "initializer_range": 0.1},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )


def glm4v():
    marks = {}
    for kind in ("image", "video"):
        marks |= {f"{kind}_start": f"<|begin_of_{kind}|>", kind: f"<|{kind}|>", f"{kind}_end": f"<|end_of_{kind}|>"}
    tokens = list(marks.values())
    tokenizer = byte_tokenizer(["<|im_start|>", *tokens])
    processor = tf.Glm4vProcessor(
        image_processor=tf.Glm4vImageProcessor(size={"shortest_edge": 1568, "longest_edge": 20000}),
        tokenizer=tokenizer,
        video_processor=tf.Glm4vVideoProcessor(size={"shortest_edge": 1568, "longest_edge": 40000}),
        chat_template=template("".join(tokens[:3]), "".join(tokens[3:])),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1], "partial_rotary_factor": 0.5}
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 48, "intermediate_size": 32}
    return processor, tf.Glm4vConfig(
        text_config=text_config(tokenizer, rope_parameters=rope),
        vision_config={**vision, "image_size": 56, "initializer_range": 0.1},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()},
    )


def gemma3():
    """Its sliding window is shorter than any prompt."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = byte_tokenizer(["<|im_start|>"], extra_special_tokens=named, **_BOS)
    processor = tf.Gemma3Processor(
        image_processor=tf.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer=tokenizer,
        image_seq_length=4,
        chat_template="{{ bos_token }}" + template("<start_of_image>"),
    )
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    return processor, tf.Gemma3Config(
        text_config=text_config(tokenizer, head_dim=12, query_pre_attn_scalar=16, sliding_window=8, layer_types=layers),
        vision_config={**VISION, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )


def llama():
    tokenizer = byte_tokenizer(["<|im_start|>"], chat_template="{{ bos_token }}" + TEXT_TEMPLATE, **_BOS)
    return tokenizer, tf.LlamaConfig(**text_config(tokenizer))
