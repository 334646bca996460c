"""The two dependences mean what they say, on the real model at its own resolution."""

import numpy as np
import pytest
from mmrl.datamodules import load_image, read_samples
from PIL import Image, ImageDraw, ImageFont

from mmrl.pages.explanation import completion_ids, given_completion, temporal_dependence, visual_dependence
from mmrl.records.clip import Clip
from mmrl.records.rollouts import Sampling
from tests.helpers import SMOLVLM2, make_policy, prepare, sample

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def policy():
    return make_policy(SMOLVLM2, {"do_image_splitting": False})


def on_digit_and_rest(policy, dependence, question, sentence):
    ids = completion_ids(policy.adapter, sentence.format(question.answer))
    values = dependence(policy, given_completion(policy, *prepare(policy, [question]), ids, Sampling()))[0].tolist()
    return values.pop(ids.index(policy.adapter.tokenizer.convert_tokens_to_ids(question.answer))), values


def order_question(*digits):
    """In print, since the untrained model seldom knows which handwritten digit came last."""
    frames = [Image.new("RGB", (256, 256), "white") for _ in digits]
    for frame, digit in zip(frames, digits, strict=True):
        ImageDraw.Draw(frame).text((128, 128), str(digit), "black", ImageFont.load_default(180), "mm")
    clip = Clip(np.stack(frames), [0.0, 1.0, 2.0])
    return sample("Which digit is shown last?", videos=[clip], answer=str(digits[-1]))


@pytest.mark.parametrize("index", range(2))
def test_visual_dependence_is_highest_on_the_token_that_names_a_handwritten_digit(policy, index):
    question = read_samples("builtin:digits@test")[index]
    question.images = [load_image(question.images[0])]
    digit, rest = on_digit_and_rest(policy, visual_dependence, question, " The digit is {} in this image.")
    assert digit > max(1.0, 2 * max(rest))


def test_temporal_dependence_is_on_the_answer_to_an_order_question(policy):
    digit, rest = on_digit_and_rest(policy, temporal_dependence, order_question(3, 8, 5), " The last digit is {}.")
    assert digit > max(0.2, 2 * max(map(abs, rest)))


def test_temporal_dependence_is_zero_for_identical_frames(policy):
    digit, rest = on_digit_and_rest(policy, temporal_dependence, order_question(5, 5, 5), " The last digit is {}.")
    assert {digit, *rest} == {0}
