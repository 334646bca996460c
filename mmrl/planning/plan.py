"""From a run's trainer, module and data to its plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer

from mmrl.modules.training import TrainingModule
from mmrl.planning.advice import advice
from mmrl.planning.gpu import Device
from mmrl.planning.ledger import GIB, Cost
from mmrl.planning.step import simulate_step
from mmrl.planning.teachers import with_views
from mmrl.planning.workload import Workload, unlike
from mmrl.policy.paths.choice import layer_types
from mmrl.records.part import traits_of
from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.samplers import NativeSampler, Sampler, VLLMSampler, VLLMServerSampler
from mmrl.sources import Sampled
from mmrl.utils.errors import require


@dataclass
class Plan:
    """What one step takes on each GPU.

    Attributes:
        phases: The cost of each.
        device: What each rank runs on.
        assumed: What stood in for the data.
        not_run: What the figures take on trust, or leave out.
        advice: What to change. Nothing, if the run fits.
    """

    phases: dict[str, Cost]
    device: Device
    assumed: str
    not_run: list[str]
    advice: list[str]

    def as_json(self) -> dict[str, Any]:
        phases = {
            name: {
                "peak_gib": cost.peak / GIB,
                "tflop": cost.flops / 1e12,
                "device_ops": cost.device_ops,
                "host_syncs": cost.host_syncs,
                "sent_gb": cost.sent / 1e9,
            }
            for name, cost in self.phases.items()
        }
        return {
            "fits": not self.advice,
            "peak_gib": max(each["peak_gib"] for each in phases.values()),
            "phases": phases,
        }


def make_plan(trainer: Trainer, module: TrainingModule, data: Any, workload: Workload, device: Device) -> Plan:
    """Simulate a step on made-up data, of the sizes that a DataModule of mmrl's gives. This uses the module up."""
    longest, recorded = module.sampling.max_new_tokens, module.source.recorded
    length = workload.answer_tokens or longest
    require(
        recorded or length <= longest,
        f"--answer_tokens is {length}, above --model.max_new_tokens, {longest}. Lower it.",
    )
    sampler, strategies = module.sampler, module.source._chain()
    prompt = workload.prompt(replace(module.preparer, qwen_vl_utils=data.qwen_vl_utils), data.clip_reader)
    prompt = with_views(prompt, module.teachers, data.clip_reader, data.qwen_vl_utils)
    if len(strategies) > 1 or module.source.samples_ahead:
        module.source = Sampled()  # by now the module has any teacher of theirs
    pair = module.source.responses == "pair"
    if recorded:
        prompt = workload.answered(prompt, module.preparer.adapter.tokenizer, length, pair)
        workload = replace(workload, answer_tokens=min(length, longest))  # validation still samples
    validates = data.sources["val"] is not None and trainer.limit_val_batches
    sizes = [data.batch_size, data.val_batch_size] if validates else [data.batch_size]
    batches = [PromptBatch(unlike(prompt, size), [], False) for size in sizes]
    phases = simulate_step(trainer, module, batches, workload, device)
    answers = f"{module.sampling.group_size} completion{'s' * (module.sampling.group_size > 1)}"
    if recorded:
        answers = "two responses" if pair else "a response"
    assumed = (
        f"{data.batch_size} prompt{'s' * (data.batch_size > 1)} of {len(prompt):,} tokens{_media(prompt)}, "
        f"each with {answers} of {length:,}"
    )
    changes = list(advice(trainer, module, sampler, phases, device))
    samples = "sample" in phases or "validate" in phases
    not_run = _not_run(module, _not_sampled(sampler, device.capacity) if samples else None)
    left_out = [f"{type(each).__name__}: the step is planned with plain groups." for each in strategies[1:]]
    return Plan(phases, device, assumed, [*not_run, *left_out], changes)


def _media(prompt: Prompt) -> str:
    vision = int(prompt.vision_mask.sum())
    return f" ({vision:,} for {'a video' if prompt.sample.videos else 'an image'})" if vision else ""


def _not_sampled(sampler: Sampler, capacity: int) -> str:
    if isinstance(sampler, NativeSampler):
        return "Decoding: one token ran, and was multiplied. Its operations are those before compiling and CUDA graphs."
    if isinstance(sampler, VLLMSampler):
        share = sampler.gpu_memory_utilization * capacity / GIB
        return (
            f"vLLM: its memory is taken to be its share of the GPU, {share:.1f} GiB, and its work is left out. "
            "To plan for a machine without vLLM, add --model.sampler native."
        )
    if isinstance(sampler, VLLMServerSampler):
        return "The vLLM server: only the gathering of weights for it is counted."
    return f"The sampler {type(sampler).__name__}: neither its memory nor its work is counted."


def _not_run(module: TrainingModule, sampling: str | None) -> Iterator[str]:
    yield "Micro-batches and updates of one shape: each ran once, and its figures were multiplied."
    if sampling:
        yield sampling
        yield "Rewards: a model that one of them keeps on the GPU is left out."
    adapter = module.preparer.adapter
    if "linear_attention" in layer_types(adapter.config):
        yield (
            "flash-linear-attention: recurrent layers are counted as transformers runs them without it, a chunk of "
            "tokens at a time."
        )
    if adapter.reads_media and not module.policy_options.freeze_vision:
        yield (
            "Short completions: a micro-batch then holds more images, and training the vision encoder on them can take "
            "more memory. Try --answer_tokens 32 too."
        )
    members = [each for teacher in module.teachers.teachers for each in teacher.members]
    if any(each.url for each in members):
        yield "The teacher's server: neither its memory nor its work is counted."
    if any(each.hint for each in members):
        yield "The teacher's hint: it is taken to be as long as --text_tokens, and any sibling."
    if any("samples_after_rewards" in traits_of(rule) for rule in module.credit):
        yield "Branches: each point is counted as a prompt of its own, which takes more than a shared prefix does."
    if module.dynamic_sampling:
        yield "Dynamic sampling: one round is counted."
