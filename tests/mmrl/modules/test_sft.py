from dataclasses import replace

import pytest
import torch
from mmrl.datamodules import ImageDataModule
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmrl import GRPO, SFT, MMRLError
from mmrl.records.sample import Response
from mmrl.samplers import Sampler
from mmrl.sources import Recorded
from tests.helpers import fit, flat, make_trainer, mixed_samples, relative_error, sample

REPLIES = ["A cat.", "Nothing to see, so I count: 1, 2, 3.", "They differ.", "Yes"]


def demonstrations(replies=REPLIES):
    return [replace(each, responses=[Response(text)]) for each, text in zip(mixed_samples(), replies, strict=True)]


def data(train, val=None, **options):
    return ImageDataModule(train, val, batch_size=len(train), shuffle=False, num_workers=0, **options)


def loss_with_labels(folder, samples):
    """The model's own loss on its own processor's output, and the model."""
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    total, count = 0, 0
    for each in samples:
        turn = {"role": "assistant", "content": [{"type": "text", "text": each.responses[0].text}]}
        texts = [
            processor.apply_chat_template(each.messages, add_generation_prompt=True),
            processor.apply_chat_template([*each.messages, turn]).rstrip(),
        ]
        images = [each.images] if each.images else None
        prompt, whole = (processor(text=[text], images=images, return_tensors="pt") for text in texts)
        labels = whole["input_ids"].clone()
        labels[:, : prompt["input_ids"].shape[1]] = -100
        assert labels[0, -1] == processor.tokenizer.eos_token_id
        model.base_model.rope_deltas = None
        total += model(**whole, labels=labels).loss * (labels >= 0).sum()
        count += (labels >= 0).sum()
    return total / count, model


@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 1, "freeze_vision": False}])
def test_loss_and_gradient_equal_the_models_own_forward_with_labels(family, options):
    module = SFT(family, learning_rate=0, max_grad_norm=None, max_new_tokens=2, **options)
    seen = fit(module, data=data(demonstrations(), demonstrations()))
    loss, model = loss_with_labels(family, demonstrations())
    loss.backward()
    trained = [name for name, weight in module.policy.model.named_parameters() if weight.requires_grad]
    assert seen.metrics[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert module.trainer.callback_metrics["val/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert relative_error(seen.gradients[0], flat(model.get_parameter(name).grad for name in trained)) < 1e-4


def test_it_learns_to_write_the_responses_and_to_stop(tiny):
    samples = [replace(sample(f"Say {word}"), responses=[Response(word)]) for word in ("up", "down")]
    module = SFT(tiny(), learning_rate=1e-2, max_new_tokens=8)
    fit(module, 40, data(samples))
    predicted = make_trainer().predict(module, DataLoader(samples, batch_size=2, collate_fn=list))
    assert [each["completions"][0].strip() for each in predicted[0]] == ["up", "down"]


def test_training_calls_neither_the_sampler_nor_the_rewards_and_takes_the_chosen_side_of_a_pair(tiny):
    class Broken(Sampler):
        def serving(self, *_):
            raise AssertionError

        __call__ = serving

    pair = replace(sample("Which?"), responses=[Response("bad", 0.0), Response("good", 1.0)])
    module = SFT(tiny(), sampler=Broken(), rewards=[lambda completions: 1 / 0])
    seen = fit(module, data=DataLoader([pair], collate_fn=list))
    assert seen.rollouts[0].texts == ["good"]
    assert not {"train/reward", "train/sampler_gap", "train/tied_groups"} & set(seen.metrics[0])


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_run_equals_an_unbroken_one(tiny, tmp_path, lora):
    def module():
        torch.manual_seed(0)
        return SFT(tiny(), learning_rate=1e-3, warmup_steps=2, lora=lora)

    whole, first = fit(module(), 3, data(demonstrations())), module()
    fit(first, 2, data(demonstrations()))
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit(module(), 3, data(demonstrations()), ckpt_path=tmp_path / "last.ckpt")
    assert torch.equal(resumed.gradients[0], whole.gradients[2])


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([], "no response to learn from"),
        ([" "], "response is empty"),
        (["See <|image_pad|>."], r"holds <\|image_pad\|>"),
        (["One<|end|>Two"], r"holds <\|end\|>"),
        (["long " * 40_000], "over the model's context"),
    ],
)
def test_a_bad_response_is_named_and_can_be_skipped(tiny, responses, message):
    samples = [*demonstrations(), replace(sample("odd one"), responses=list(map(Response, responses)))]
    with pytest.raises(MMRLError, match=f"odd one.*{message}"):
        fit(SFT(tiny()), data=data(samples))
    with pytest.warns(UserWarning, match=message):
        assert fit(SFT(tiny()), data=data(samples, on_bad_record="skip")).rollouts[0].texts == REPLIES


def test_a_response_that_is_labelled_false_is_not_learnt(tiny):
    samples = [*demonstrations(), replace(sample("odd one"), responses=[Response("Wrong.", 0.0)])]
    module = SFT(tiny(), learning_rate=0, max_new_tokens=1)
    with pytest.warns(UserWarning, match="odd one.*label is false"):
        seen = fit(module, data=data(samples, samples, on_bad_record="skip"))
    assert seen.rollouts[0].texts == REPLIES
    assert module.trainer.callback_metrics["val/loss"] == pytest.approx(seen.metrics[0]["train/loss"], abs=1e-5)


def test_reasoning_that_the_template_would_drop_is_kept_and_the_turn_is_closed(tiny):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content[0].text.split('</think>')[-1] }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think>\n{% endif %}"
    )
    module = SFT(tiny(), processor_kwargs={"chat_template": template})
    seen = fit(module, data=data([replace(sample("Why?"), responses=[Response("<think>So.</think>Thus.")])]))
    assert module.policy.adapter.tokenizer.decode(seen.rollouts[0].completion_ids[0]) == "So.</think>Thus.<|end|>"


def test_options_that_cannot_act_are_rejected(tiny):
    with pytest.raises(MMRLError, match="val_temperature"):
        SFT(tiny(), temperature=0.7)
    with pytest.raises(MMRLError, match="Use --model SFT"):
        fit(GRPO(tiny(), source=Recorded()), data=data(demonstrations()))
