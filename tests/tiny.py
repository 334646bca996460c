"""Real model and processor classes at a tiny size, with random weights."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "smolvlm"]
OTHER_MODELS = ["llava", "qwen2_vl"]

QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IDS = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
_SMOL_TOKENS = ["<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _template(image, video=""):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}: {% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


QWEN_TEMPLATE = _template(*(f"<|vision_start|><|{media}_pad|><|vision_end|>" for media in ("image", "video")))


def byte_tokenizer(special, size=0):
    """One token for each byte. The pad token is also an end token, as in several real models.

    Words that no text is encoded to fill it up to ``size``.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += [f"w{index}" for index in range(size - len(alphabet) - len(special) - 2)]
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>")
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def _text_config(tokenizer, **more):
    return {
        "vocab_size": len(tokenizer) + 7,  # real models have rows beyond their tokenizer too
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,  # large enough that positions and pictures change the output
        "attention_dropout": 0.3,  # which mmrl must keep off
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **more,
    }


def _qwen(kind):
    tokenizer = byte_tokenizer(QWEN_TOKENS)
    patch = 16 if kind == "qwen3_vl" else 14
    sizing = {"patch_size": patch, "size": {"shortest_edge": 4 * patch**2, "longest_edge": 48 * patch**2}}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    text = _text_config(tokenizer, rope_parameters=rope)
    vision = {"depth": 2, "num_heads": 2, "patch_size": patch, "initializer_range": 0.1}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 48}
    video = tf.Qwen2VLVideoProcessor(**sizing)
    if kind == "qwen3_vl":
        classes = tf.Qwen3VLProcessor, tf.Qwen3VLConfig
        text["head_dim"] = 12
        vision |= {**sizes, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        video = tf.Qwen3VLVideoProcessor(**sizing, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    elif kind == "qwen2_5_vl":
        classes = tf.Qwen2_5_VLProcessor, tf.Qwen2_5_VLConfig
        vision |= {**sizes, "fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
    else:
        classes = tf.Qwen2VLProcessor, tf.Qwen2VLConfig
        vision |= {"embed_dim": 32, "hidden_size": 48}
    processor = classes[0](
        image_processor=tf.Qwen2VLImageProcessor(**sizing, image_mean=video.image_mean, image_std=video.image_std),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=QWEN_TEMPLATE,
    )
    ids = dict(zip(QWEN_IDS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:]), strict=True))
    tied = kind == "qwen3_vl"  # as the smaller real models have it
    return processor, classes[1](text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)


_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def _smolvlm():
    tokenizer = byte_tokenizer(_SMOL_TOKENS)
    sizing = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = tf.SmolVLMProcessor(
        image_processor=tf.SmolVLMImageProcessor(**sizing),
        tokenizer=tokenizer,
        video_processor=tf.SmolVLMVideoProcessor(**sizing),
        image_seq_len=4,
        chat_template=_template("<image>"),
    )
    config = tf.SmolVLMConfig(
        text_config=_text_config(tokenizer, model_type="llama"),
        vision_config=_VISION,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return processor, config


def _llava():
    tokenizer = byte_tokenizer(["<|im_start|>", "<image>"])
    processor = tf.LlavaProcessor(
        image_processor=tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        tokenizer=tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    config = tf.LlavaConfig(
        text_config=_text_config(tokenizer, model_type="llama"),
        vision_config={**_VISION, "model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    return processor, config


def save_tiny_model(kind, folder):
    processor, config = {"smolvlm": _smolvlm, "llava": _llava}.get(kind, lambda: _qwen(kind))()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(config)
    tokenizer = processor.tokenizer
    # Sampling defaults like those that some Qwen checkpoints ship, which mmrl must ignore.
    model.generation_config = tf.GenerationConfig(
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id], do_sample=True, top_k=1, repetition_penalty=1.5
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
