"""Names the settings to change when a run does not fit."""

import math
from collections.abc import Iterator, Mapping

from lightning.pytorch import Trainer

from mmrl.modules.training import TrainingModule
from mmrl.planning.gpu import Device
from mmrl.planning.ledger import GIB, Cost
from mmrl.planning.sampling import engine_weights
from mmrl.samplers import NativeSampler, Sampler, VLLMSampler
from mmrl.scaling.strategy import FSDP

_SAMPLING = ("sample", "validate")
# Where weights, gradients and the optimiser take more of the memory than this, too little is left for any pass.
_MOST_FOR_STATE = 0.8


def advice(
    trainer: Trainer, module: TrainingModule, sampler: Sampler, phases: Mapping[str, Cost], device: Device
) -> Iterator[str]:
    """A line for each thing that does not fit."""
    memory, capacity = device.for_tensors, device.capacity
    over = [name for name, cost in phases.items() if cost.peak > memory]
    state = max(phases["at_rest"].peak, phases["optimizer"].peak)
    if over and state > _MOST_FOR_STATE * memory:
        yield f"Weights, gradients and the optimiser take {state / GIB:.1f} GiB. {_for_state(trainer, module)}"
        return
    if isinstance(sampler, VLLMSampler) and any(name in phases for name in _SAMPLING):
        weights = engine_weights(module.policy, sampler, trainer.precision)
        share = sampler.gpu_memory_utilization * capacity
        excess = max(phases[name].peak for name in _SAMPLING if name in phases) - memory
        room = max(share, weights) - excess
        if room <= weights:
            yield (
                f"vLLM's weights take {weights / GIB:.1f} GiB, which leaves it no KV cache beside the trainer. Raise "
                "--model.sampler.tensor_parallel_size, or sample on other GPUs with VLLMServerSampler."
            )
        elif excess > 0 or share <= weights:
            most = math.floor(100 * room / capacity) / 100
            cause = "vLLM takes too much" if excess > 0 else f"vLLM has no room for {weights / GIB:.1f} GiB of weights"
            yield f"{cause}. Set --model.sampler.gpu_memory_utilization {most}."
    elif isinstance(sampler, NativeSampler) and any(name in over for name in _SAMPLING):
        yield (
            "Sampling takes too much. Lower --model.sampler.max_answers, or --model.micro_batch_tokens, which bounds "
            "the prompts that are prefilled at once."
        )
    elif any(name in over for name in _SAMPLING):
        yield "Handing the weights to the sampler takes too much. Shard over more GPUs, or use --model.lora.rank 16."
    if passes := [name for name in over if name not in _SAMPLING]:
        options = module.policy_options
        if "update" in passes and not options.gradient_checkpointing:
            yield "The update's activations take too much. Set --model.gradient_checkpointing true."
        else:
            yield (
                f"A micro-batch takes too much in: {', '.join(passes)}. Lower --model.micro_batch_tokens. One always "
                "holds a prompt and a completion, so beyond that, shorten those."
            )


def _for_state(trainer: Trainer, module: TrainingModule) -> str:
    strategy, count = trainer.strategy, trainer.num_nodes * trainer.num_devices
    if not isinstance(strategy, FSDP):
        spread = "Set --trainer.strategy fsdp" + ", with more --trainer.devices" * (count == 1)
    elif (strategy.shard_size or count) < count:
        spread = f"Set --trainer.strategy mmrl.FSDP --trainer.strategy.shard_size {count}"
    else:
        spread = "Shard over more GPUs, with --trainer.devices, or --trainer.num_nodes and the strategy's shard_size"
    return spread + ("." if module.policy_options.lora else ", or train adapters with --model.lora.rank 16.")
