"""The work that every trainer is given."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TEACHER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
# One tile of 256 pixels, which is 16 vision tokens, for the studies on handwritten digits.
DIGITS_PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}}
SIDE = 512
QUESTION = "Describe what you see."
LEARNING_RATE = 1e-6


@dataclass
class Workload:
    """The prompts and answers of each step.

    Attributes:
        frames: Pictures in the prompt. TRL, which has no video, gets several as so many images.
        answer_tokens: Every answer is forced to this length.
        answers: To each prompt.
        prompts: In each step.
        as_video: Give every model the frames as one video. TRL has no such input, and is left out.
        model: A Hugging Face Hub id, or a folder.
        teacher: Likewise, for distillation.
        device: cpu or cuda.
        dtype: Of the weights and the arithmetic.
    """

    frames: int
    answer_tokens: int
    answers: int = 8
    prompts: int = 1
    as_video: bool = False
    model: str = MODEL
    teacher: str = TEACHER
    device: str = "cpu"
    dtype: str = "float32"

    @property
    def is_smolvlm(self) -> bool:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.model).model_type in ("smolvlm", "idefics3")

    @property
    def processor(self) -> dict[str, Any]:
        return {"do_image_splitting": False, "size": {"longest_edge": SIDE}} if self.is_smolvlm else {}

    def pictures(self, prompt: int) -> list[Image.Image]:
        """Noise that no other prompt has, so that no cache can help."""
        noise = np.random.default_rng(prompt).integers(0, 256, (self.frames, SIDE, SIDE, 3), dtype=np.uint8)
        return [Image.fromarray(frame) for frame in noise]

    def demonstrations(self, steps: int) -> list[dict[str, Any]]:
        """For SFT, in TRL's layout, which both trainers get. Each set of pictures has ``answers`` records."""
        response = [{"role": "assistant", "content": " ".join(["word"] * self.answer_tokens)}]
        return [
            {
                "images": pictures,
                "prompt": [{"role": "user", "content": f"{number}. {QUESTION}"}],
                "completion": response,
            }
            for pictures in map(self.pictures, range(steps * self.prompts))
            for number in range(self.answers)
        ]

    def pairs(self, steps: int) -> list[dict[str, Any]]:
        """For DPO, likewise."""
        rejected = [{"role": "assistant", "content": " ".join(["thing"] * self.answer_tokens)}]
        records = self.demonstrations(steps)
        return [{"chosen": record.pop("completion"), "rejected": rejected, **record} for record in records]

    def sample(self, prompt: int) -> Any:
        """For mmrl. Frames are a clip only for SmolVLM: Qwen would merge them in pairs, and do less work than TRL."""
        from mmrl import Sample
        from mmrl.records.clip import Clip

        pictures, as_clip = self.pictures(prompt), self.as_video or (self.frames > 1 and self.is_smolvlm)
        marks = [{"type": "video"}] if as_clip else [{"type": "image"}] * self.frames
        chat = [{"role": "user", "content": [*marks, {"type": "text", "text": QUESTION}]}]
        if as_clip:
            return Sample(chat, videos=[Clip(np.stack(pictures), [float(second) for second in range(self.frames)])])
        return Sample(chat, pictures)


WORKLOADS = {
    "image": Workload(1, 32),
    "video": Workload(4, 32),
    "long": Workload(1, 256),
    "batch": Workload(1, 256, prompts=8),
    "clip": Workload(16, 256, as_video=True),
}


def random_reward(completions: list, **_: object) -> list[float]:
    """No group ties, so none can be skipped."""
    return [random.random() for _ in completions]
