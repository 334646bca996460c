import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mmrl.utils.token_offsets import token_ends, token_ranges
from tests.helpers import SMOLVLM2
from tests.mmrl.rewards.helpers import BYTES


class WithoutBackend:
    def __init__(self, tokenizer):
        self.decode, self.all_special_ids = tokenizer.decode, tokenizer.all_special_ids


def sentencepiece():
    """As in Llama: a mark for spaces, dropped at the start, and bytes for what the vocabulary lacks."""
    words = ["▁a", "▁cat", "s", "▁", *(f"<0x{byte:02X}>" for byte in "√é".encode())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def pieces(tokenizer, ids):
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return [text[start:end] for start, end in token_ranges(tokenizer, ids, text)]


def check_random_ids(tokenizer, vocabulary):
    stream = random.Random(0)
    for _ in range(200):
        ids = stream.choices(vocabulary, k=stream.randrange(12))
        text = tokenizer.decode(ids, skip_special_tokens=True)
        ends = token_ends(tokenizer, ids, text)
        assert len(ends) == len(ids)
        assert all(a <= b for a, b in pairwise([0, *ends]))
        assert max(ends, default=0) == len(text)
        for token, piece in zip(ids, pieces(tokenizer, ids), strict=True):
            alone = tokenizer.decode([token], skip_special_tokens=True)
            if token in tokenizer.all_special_ids:
                assert piece == ""
            elif "\ufffd" not in alone:
                assert alone in piece


@pytest.mark.parametrize("tokenizer", [BYTES, WithoutBackend(BYTES)])
def test_a_character_is_written_by_its_last_token_and_belongs_to_all_of_them(tokenizer):
    ids = BYTES.encode("a<mark>√b<|end|>")
    assert token_ends(tokenizer, ids, "a√b") == [1, 1, 1, 1, 2, 3, 3]
    assert pieces(tokenizer, ids) == ["a", "", "√", "√", "√", "b", ""]


def test_a_completion_may_stop_within_a_character():
    ids = [*BYTES.encode("a√")[:-1], *BYTES.encode("<mark><|end|>")]
    assert pieces(BYTES, ids) == ["a", "\ufffd", "\ufffd", "", ""]


def test_a_space_that_the_decoder_drops_shifts_nothing():
    assert pieces(sentencepiece(), [0, 1, 2, 3, 4, 5, 6, 9]) == ["a", " cat", "s", " ", "√", "√", "√", ""]


@pytest.mark.parametrize("tokenizer", [BYTES, WithoutBackend(BYTES)])
def test_any_bytes_are_covered_in_order(tokenizer):
    check_random_ids(tokenizer, [*range(len(BYTES) + 3), *BYTES.all_special_ids * 20])


def test_any_sentencepiece_ids_are_covered_in_order():
    check_random_ids(sentencepiece(), range(10))


@pytest.mark.pretrained
def test_the_real_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM2)
    text = " The area is 3√2 ≈ 4.24 , isn't it ?\n\n三角形 🙂"
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert token_ranges(tokenizer, encoded.input_ids, text) == encoded.offset_mapping
    # Sampled letter by letter, which encoding the text again would not give.
    ids = tokenizer.convert_tokens_to_ids(["t", "h", "e", "Ġcat", "<end_of_utterance>"])
    assert pieces(tokenizer, ids) == ["t", "h", "e", " cat", ""]
    check_random_ids(tokenizer, [*range(400), *range(400, len(tokenizer), 97)])
