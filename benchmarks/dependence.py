"""Do the dependences of `mmrl explain` fall on the token that names the digit? The untrained SmolVLM2, on a CPU.

python benchmarks/dependence.py
"""

import argparse
from statistics import mean

from mmrl.datamodules import load_image, load_video, read_samples

from mmrl.pages.explanation import completion_ids, given_completion, temporal_dependence, visual_dependence
from mmrl.policy.loading import load_adapter, load_policy
from mmrl.policy.policy import PolicyOptions
from mmrl.records.rollouts import Sampling

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def report(policy, dependence, samples, sentence):
    """Print each record's values, and then their means."""
    if not samples:
        return
    digits, others = [], []
    for sample in samples:
        images, clips = [load_image(each) for each in sample.images], [load_video(each) for each in sample.videos]
        ids = completion_ids(policy.adapter, sentence.format(sample.answer))
        answer = given_completion(policy, policy.adapter.prepare(sample, images, clips), ids, Sampling())
        values = dependence(policy, answer)[0].tolist()
        place = ids.index(policy.adapter.tokenizer.convert_tokens_to_ids(sample.answer))
        digits.append(values.pop(place))
        others.append(values)
        chance = answer.signals["logp"][0, place].exp()
        print(f"{sample.id}: digit {digits[-1]:.2f} (p = {chance:.2f}), highest other {max(values):.2f}", flush=True)
    wins = sum(digit > max(rest) for digit, rest in zip(digits, others, strict=True))
    print(
        f"{dependence.__name__}: digit {mean(digits):.2f}, other tokens {mean(map(mean, others)):.2f}; "
        f"the digit is highest in {wins} of {len(digits)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--clips", type=int, default=8)
    options = parser.parse_args()
    policy = load_policy(MODEL, load_adapter(MODEL, {"do_image_splitting": False}), PolicyOptions(), "float32")
    report(
        policy, temporal_dependence, read_samples("builtin:digit-order@val")[: options.clips], " The last digit is {}."
    )
    report(
        policy,
        visual_dependence,
        read_samples("builtin:digits@val")[: options.images],
        " The digit is {} in this image.",
    )
