"""Times steps with and without SampleAhead, where sampling and training are about equally long.

    python benchmarks/sample_ahead.py URL [--model NAME] [--device cuda]

Start the server as docs/vllm.md says, on other cores or GPUs. A first step sets the number of passes over each rollout
that makes training as long as sampling. Completions have their full length, and rewards are random.
"""

import argparse
import random
from statistics import median

from lightning.pytorch import Callback, Trainer, seed_everything
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, Sample
from mmrl.objectives import TruncatedCorrection
from mmrl.rewards import Reward
from mmrl.samplers import VLLMServerSampler
from mmrl.sources import SampleAhead

PHASES = ("time/step", "time/sample", "time/update", "time/wait", "train/sampler_gap")


class AtRandom(Reward):
    def score(self, completion):
        return random.random()


class Times(Callback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer, *_) -> None:
        self.steps.append({name: float(trainer.callback_metrics.get(name, 0)) for name in PHASES})


def timed(options: argparse.Namespace, staleness: int, passes: int, steps: int) -> list[dict[str, float]]:
    """Each step's figures, after one that is dropped."""
    seed_everything(0, verbose=False)
    questions = [f"Tell a story about {number} sheep." for number in range((steps + 2) * options.prompts)]
    samples = [Sample([{"role": "user", "content": [{"type": "text", "text": text}]}]) for text in questions]
    module = GRPO(
        options.model,
        rewards=[AtRandom()],
        sampler=VLLMServerSampler(options.url),
        source=SampleAhead(staleness),
        correction=TruncatedCorrection(),
        group_size=options.group_size,
        min_new_tokens=options.tokens,
        max_new_tokens=options.tokens,
        passes=passes,
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    times, precision = Times(), "32-true" if options.device == "cpu" else "bf16-mixed"
    trainer = Trainer(
        accelerator=options.device,
        devices=1,
        precision=precision,
        max_steps=(steps + 1) * passes,
        callbacks=times,
        **quiet,
    )
    trainer.fit(module, ImageDataModule(samples, batch_size=options.prompts, num_workers=0))
    return times.steps[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that it serves")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    (first,) = timed(options, 0, 1, 1)
    passes = max(1, round(first["time/sample"] / first["time/update"]))
    print(f"{passes} passes.\n\n| Source | {' | '.join(PHASES)} |\n" + "|---" * (len(PHASES) + 1) + "|")
    seconds = []
    for staleness, name in enumerate(("Sampled", "SampleAhead")):
        steps = timed(options, staleness, passes, options.steps)
        columns = [[step[phase] for step in steps] for phase in PHASES]
        cells = (f"{median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        seconds.append(median(columns[0]))
    print(f"\nSampling ahead cuts a step by {1 - seconds[1] / seconds[0]:.0%}.")


if __name__ == "__main__":
    main()
