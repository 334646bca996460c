"""The scripted episodes of other_steps.py: two crops, each of its own box, and then an answer.

Both trainers get the same environment, chat template and tokens. Each still computes every token's distribution.
"""

import atexit
import json
import tempfile
from itertools import count
from typing import Any

import torch
from workloads import Workload

# SmolVLM's own, with the tools and the calls without which TRL takes none.
TEMPLATE = (
    "<|im_start|>{% if tools %}System: Call in <tool_call> tags: {{ tools | tojson }}<end_of_utterance>\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
TURNS = 3


class Zoom:
    def reset(self, images: list, **_: object) -> None:
        self.image = images[0]

    def zoom(self, box: list[int]) -> list:
        """Zoom in on the image.

        Args:
            box: Its corners, in pixels.
        """
        return [{"type": "image", "image": self.image.crop(tuple(box))}]


def scripts(workload: Workload, tokenizer: Any) -> list[list[list[int]]]:
    """For each episode of a step, the ids of each turn."""
    found = []
    for episode in range(workload.prompts * workload.answers):
        boxes = [[100 + 7 * episode, 100 + 50 * turn, 400, 400] for turn in range(TURNS - 1)]
        turns = [f"<tool_call>{json.dumps({'name': 'zoom', 'arguments': {'box': box}})}</tool_call>" for box in boxes]
        turns.append(" word" * (workload.answer_tokens - 1))
        found.append([[*tokenizer.encode(turn, add_special_tokens=False), tokenizer.eos_token_id] for turn in turns])
    return found


def script_trl(workload: Workload, processor: Any, model: torch.nn.Module) -> None:
    from trl.chat_template_utils import qwen3_template

    processor.chat_template = processor.tokenizer.chat_template = TEMPLATE
    template = json.dumps(qwen3_template).replace(r"<|im_start|>assistant\n", "Assistant:")
    template = template.replace("<|im_end|>", "<end_of_utterance>").replace(r"<\\|im_end\\|>", "<end_of_utterance>")
    processor.tokenizer.response_template = json.loads(template)
    generate, calls, episodes = model.generate, count(), scripts(workload, processor.tokenizer)

    def scripted(**inputs: Any) -> torch.Tensor:
        turn, start = next(calls) % TURNS, inputs["input_ids"].shape[1]

        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            tokens = [own[turn][min(ids.shape[1] - start, len(own[turn]) - 1)] for own in episodes]
            return torch.full_like(scores, -1e9).scatter(1, ids.new_tensor(tokens)[:, None], 0)

        inputs.pop("token_type_ids", None)  # TRL adds them after a tool's image, and SmolVLM takes none
        return generate(**inputs, logits_processor=[force])

    def by_episode(images: list, **options: Any) -> Any:
        """TRL gives all the episodes' images as one list, which SmolVLM would take for one episode's."""
        each = len(images) // len(episodes)
        rows = images if isinstance(images[0], list) else [images[n : n + each] for n in range(0, len(images), each)]
        return preprocess(rows, **options)

    preprocess = processor.image_processor.preprocess
    model.generate, processor.image_processor.preprocess = scripted, by_episode


def script_mmrl(workload: Workload) -> dict[str, Any]:
    """The module's options. Each token's id stands in the place of its random number."""
    from transformers import AutoProcessor

    from mmrl.samplers import NativeSampler, turn_batch

    class Scripted(NativeSampler):
        def _choose(self, logp: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
            drawn = super()._choose(logp, uniform.frac())
            return uniform.long().where(uniform >= 1, drawn)

    processor, folder = AutoProcessor.from_pretrained(workload.model), tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    processor.chat_template, tokenizer = TEMPLATE, processor.tokenizer
    processor.save_pretrained(folder.name)
    rows = [torch.tensor([token for turn in own for token in turn]) for own in scripts(workload, tokenizer)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).float()
    turn_batch.uniforms = lambda *_: ids
    lengths = {"min_new_tokens": 0, "max_new_tokens": ids.shape[1]}
    return {
        "environment_factory": Zoom,
        "sampler": Scripted(),
        "processor": folder.name,
        **lengths,
    }
