"""One trainer's side of step_time.py and other_steps.py. After each step it reports JSON and waits for a line."""

import gc
import json
import math
import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from episodes import Zoom, script_mmrl, script_trl
from workloads import LEARNING_RATE, QUESTION, Workload, random_reward


class Clock:
    """Times all that happens between two reports: loading the media, sampling, rewards, the update and logging."""

    def __init__(self) -> None:
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever the libraries print must not land among the reports
        self.start = time.perf_counter()

    def report(
        self, model: torch.nn.Module, prompt_tokens: int, vision_tokens: int, answer_tokens: int, **more: float
    ) -> None:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if weights[0].is_cuda:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        figures = {
            "seconds": time.perf_counter() - self.start,
            "peak_gib": peak / 2**30,
            "trainable_weights": sum(weight.numel() for weight in weights),
            "dtype": str(weights[0].dtype),
            "prompt_tokens": prompt_tokens,
            "vision_tokens": vision_tokens,
            "answer_tokens": answer_tokens,
        }
        self.send(figures | more)

    def send(self, figures: dict) -> None:
        print(json.dumps(figures), file=self.reports, flush=True)
        input()
        self.start = time.perf_counter()


def load_for_trl(workload: Workload) -> tuple:
    """The processor, and the model with its vision encoder frozen."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(workload.model, dtype=workload.dtype).requires_grad_(False)
    for trained in (model.get_decoder(), model.get_output_embeddings()):
        trained.requires_grad_(True)
    return AutoProcessor.from_pretrained(workload.model, **workload.processor), model


def trl_options(workload: Workload, steps: int) -> dict:
    return {
        "output_dir": tempfile.gettempdir(),
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": workload.device == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_trl_offline(method: str, workload: Workload, steps: int, clock: Clock) -> None:
    """SFT or DPO."""
    import trl
    from datasets import Dataset

    (processor, model), seen = load_for_trl(workload), []

    class Trainer(getattr(trl, f"{method}Trainer")):
        def compute_loss(self, model, inputs, *others, **options):
            ids = inputs["input_ids"]
            learnt = inputs["labels"] >= 0 if method == "SFT" else inputs["completion_mask"].bool()
            ends = (learnt & (ids == processor.tokenizer.eos_token_id)).int()
            learnt &= ends.cumsum(1) == ends  # the line break after the end is not counted
            seen[:] = len(ids[0]), int((ids[0] == processor.image_token_id).sum()), int(learnt.sum())
            return super().compute_loss(model, inputs, *others, **options)

    sizes = {"per_device_train_batch_size": workload.prompts * workload.answers, "max_length": None}
    Trainer(
        model,
        args=getattr(trl, f"{method}Config")(**sizes, **trl_options(workload, steps)),
        train_dataset=Dataset.from_list(workload.demonstrations(steps) if method == "SFT" else workload.pairs(steps)),
        processing_class=processor,
        callbacks=[reporting(clock, model, seen)],
        **({"ref_model": load_for_trl(workload)[1]} if method == "DPO" else {}),
    ).train()


def reporting(clock: Clock, model: torch.nn.Module, seen: list[int]) -> object:
    from transformers import TrainerCallback

    class Report(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.report(model, *seen)

    return Report()


def generation_options(workload: Workload, processor: object, model: torch.nn.Module) -> dict:
    from mmrl.policy.vocabulary import control_tokens

    return {
        "max_completion_length": workload.answer_tokens,
        "generation_kwargs": {
            "min_new_tokens": workload.answer_tokens,
            "use_cache": True,  # SmolVLM2 ships with the cache off, which would slow TRL down
            "suppress_tokens": list(control_tokens(processor.tokenizer, model.config)),
        },
    }


def run_trl_distill(workload: Workload, steps: int, clock: Clock) -> None:
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    (processor, model), seen = load_for_trl(workload), []

    class Trainer(DistillationTrainer):
        def compute_loss(self, model, inputs, *others, **options):
            ids = inputs["prompt_ids"][0]
            seen[:] = len(ids), int((ids == processor.image_token_id).sum()), int(inputs["completion_mask"].sum())
            return super().compute_loss(model, inputs, *others, **options)

    # It samples one completion for each record, so a prompt with several is listed several times.
    prompt, pictures = [{"role": "user", "content": QUESTION}], map(workload.pictures, range(steps * workload.prompts))
    records = [{"prompt": prompt, "images": images} for images in pictures for _ in range(workload.answers)]
    config = DistillationConfig(
        per_device_train_batch_size=workload.prompts * workload.answers,
        shuffle_dataset=False,
        beta=1.0,
        **generation_options(workload, processor, model),
        **trl_options(workload, steps),
    )
    teacher = load_for_trl(replace(workload, model=workload.teacher))[1]
    callbacks = [reporting(clock, model, seen)]
    Trainer(model, teacher, config, Dataset.from_list(records), processing_class=processor, callbacks=callbacks).train()


def run_trl(workload: Workload, steps: int, clock: Clock, tools: bool = False) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    processor, model = load_for_trl(workload)
    seen = {"tokens": 0, "answer_tokens": 0}

    def reward(completions: list, completion_ids: list[list[int]], **_: object) -> list[float]:
        seen["answer_tokens"] = sum(map(len, completion_ids))
        return random_reward(completions)

    class Trainer(GRPOTrainer):
        def compute_loss(self, model, inputs, *others, **options):
            if tools:  # what came back is among the completion's ids
                seen["answer_tokens"] = int((inputs["completion_mask"] * inputs["tool_mask"]).sum())
            return super().compute_loss(model, inputs, *others, **options)

    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tokens, seen["tokens"] = state.num_input_tokens_seen - seen["tokens"], state.num_input_tokens_seen
            prompt_tokens = (tokens - seen["answer_tokens"]) // (workload.answers * workload.prompts)
            clock.report(model, prompt_tokens, seen["vision_tokens"], seen["answer_tokens"])

    def count_vision_tokens(_: torch.nn.Module, inputs: tuple) -> None:
        if inputs[0].shape[1] > 1:  # not a step of decoding
            seen["vision_tokens"] = int((inputs[0][0] == model.config.image_token_id).sum())

    model.get_input_embeddings().register_forward_pre_hook(count_vision_tokens)

    prompt = [{"role": "user", "content": QUESTION}]
    pictures = map(workload.pictures, range(steps * workload.prompts))
    records = Dataset.from_list([{"prompt": prompt, "images": images} for images in pictures])
    generation = generation_options(workload, processor, model)
    if tools:
        script_trl(workload, processor, model)
        generation = {"max_completion_length": 1024, "generation_kwargs": {"use_cache": True}}
    config = GRPOConfig(
        per_device_train_batch_size=workload.answers,
        gradient_accumulation_steps=workload.prompts,  # it still samples all of a step's answers together
        num_generations=workload.answers,
        beta=0.0,
        **generation,
        **trl_options(workload, steps),
    )
    more = {"environment_factory": Zoom} if tools else {}
    Trainer(model, reward, config, records, processing_class=processor, callbacks=[Report()], **more).train()


def run_mmrl(method: str, workload: Workload, steps: int, clock: Clock) -> None:
    from lightning.pytorch import Callback, Trainer
    from mmrl.datamodules import VideoDataModule

    import mmrl

    class Report(Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            rollouts = outputs["rollouts"]
            phases = {name: float(value) for name, value in trainer.callback_metrics.items() if "time/" in name}
            prompt = rollouts.prompts[0]
            vision = sum(int(each.vision_mask.sum()) for each in (prompt, *(i.context for i in rollouts.inserts[0])))
            clock.report(module, len(prompt), vision, int(rollouts.lengths.sum()), **phases)

    if method in ("SFT", "DPO"):
        records = workload.demonstrations(steps) if method == "SFT" else workload.pairs(steps)
        size, options = workload.prompts * workload.answers, {}
    else:
        records, size = [workload.sample(prompt) for prompt in range(steps * workload.prompts)], workload.prompts
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), workload.answer_tokens)
        options = {"rewards": [random_reward], "group_size": workload.answers, "kl_coef": 0.0, **lengths}
        options |= {"teacher": workload.teacher} if method == "Distill" else {}
        options |= script_mmrl(workload) if method == "Tools" else {}
    module = getattr(mmrl, "GRPO" if method == "Tools" else method)(
        workload.model, processor_kwargs=workload.processor, learning_rate=LEARNING_RATE, **options
    )
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    precision = {"float32": "32-true", "bfloat16": "bf16-true"}[workload.dtype]
    trainer = Trainer(
        max_steps=steps, accelerator=workload.device, devices=1, precision=precision, callbacks=[Report()], **quiet
    )
    # No loader workers, as for TRL: they would prepare media while the clock is stopped.
    trainer.fit(module, VideoDataModule(records, batch_size=size, num_workers=0, shuffle=False))


def run_floor(workload: Workload, steps: int, clock: Clock) -> None:
    from floor import rates, sizes_of

    sizes = sizes_of(workload)
    for _ in range(steps):
        flops, bandwidth = rates(workload)
        phases = sizes.floor(workload.answers, workload.answer_tokens, flops, bandwidth, workload.prompts)
        work = sum(sizes.floor(workload.answers, workload.answer_tokens, 1, math.inf, workload.prompts).values())
        clock.send({"seconds": sum(phases.values()), **phases, "flops": flops, "bandwidth": bandwidth, "work": work})


if __name__ == "__main__":
    name, clock = sys.argv[1], Clock()
    import_module("trl.trainer.grpo_trainer" if "TRL" in name else "mmrl.modules")
    runs = {f"TRL-{method}": partial(run_trl_offline, method) for method in ("SFT", "DPO")}
    runs |= {
        "TRL": run_trl,
        "TRL-Distill": run_trl_distill,
        "TRL-Tools": partial(run_trl, tools=True),
        "floor": run_floor,
    }
    run = runs.get(name, partial(run_mmrl, name))
    while job := sys.stdin.readline():
        workload, steps = json.loads(job)
        clock.start = time.perf_counter()
        run(Workload(**workload), steps, clock)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        print(json.dumps({"held_gib": torch.cuda.memory_allocated() / 2**30}), file=clock.reports, flush=True)
