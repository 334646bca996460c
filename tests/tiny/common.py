"""The tokenizer, chat templates and sizes that the tiny models share."""

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Like the real templates of text-only models, it fails on a list of content parts.
TEXT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + ': ' + message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
THINKING_SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


def template(image, video=""):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}: {% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


def byte_tokenizer(special, size=0, **options):
    """One token for each byte. The pad token is also an end token, as in several real models.

    Words that no text is encoded to fill it up to ``size``.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += [f"w{index}" for index in range(size - len(alphabet) - len(special) - 2)]
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", **options
    )
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def text_config(tokenizer, **more):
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
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **more,
    }
