"""The least time that a GRPO step could take on this machine.

The necessary work is the tower once for each picture, the prompt once to sample, T - 1 steps of decoding, and P + GT
tokens forward and backward. Only matrix products count. They run at the rate of a large square product, and a step of
decoding takes at least the time to read the weights and the cache. The optimiser is free.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from workloads import Workload


@dataclass
class Sizes:
    """What a model's cost depends on.

    Attributes:
        tower_flops: For the prompt's pictures.
        prompt: Its tokens.
        blocks: Weights in the matrices of the language model's blocks.
        head: Weights in the output head.
        query: The width of the queries, summed over layers.
        key: Likewise for the keys.
        bytes_each: Of a weight or a cached value.
    """

    tower_flops: float
    prompt: int
    blocks: int
    head: int
    query: int
    key: int
    bytes_each: int

    def floor(
        self, answers: int, tokens: int, flops_a_second: float, bytes_a_second: float, prompts: int = 1
    ) -> dict[str, float]:
        """Seconds for sampling, the tower included, and for the update."""
        prefill = 2 * self.blocks * self.prompt + 4 * self.query * self.prompt * (self.prompt + 1) / 2
        # An answer's first token is predicted by the prompt, and its last is never fed.
        steps = [
            answers * (2 * (self.blocks + self.head) + 4 * self.query * (self.prompt + fed)) for fed in range(1, tokens)
        ]
        cached = [2 * self.key * (self.prompt + answers * fed) for fed in range(1, tokens)]
        decoding = sum(
            max(
                prompts * flops / flops_a_second,
                self.bytes_each * (self.blocks + self.head + prompts * read) / bytes_a_second,
            )
            for flops, read in zip(steps, cached, strict=True)
        )
        forward = prompts * (prefill + 2 * self.head + sum(steps))
        sample = prompts * (self.tower_flops + prefill + 2 * self.head) / flops_a_second + decoding
        return {"time/sample": sample, "time/update": 3 * forward / flops_a_second}


def sizes_of(workload: Workload) -> Sizes:
    from mmrl.policy.loading import load_adapter, load_policy
    from mmrl.policy.policy import PolicyOptions

    dtype, sample = getattr(torch, workload.dtype), workload.sample(0)
    adapter = load_adapter(workload.model, workload.processor)
    policy = load_policy(workload.model, adapter, PolicyOptions(), dtype).to(workload.device).eval()
    if policy.vision_encoder is None:
        raise SystemExit("The floor needs a model that mmrl has an adapter for. Leave it out with --without-floor.")
    prompt = adapter.prepare(sample, sample.images, sample.videos)
    on_cpu = {  # torch counts the attention kernels of GPUs alone
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        policy.vision_encoder([prompt])
    layers = policy.model.get_decoder().layers
    return Sizes(
        counter.get_total_flops(),
        len(prompt),
        blocks=sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2),
        head=policy.model.get_output_embeddings().weight.numel(),
        query=sum(layer.self_attn.q_proj.out_features for layer in layers),
        key=sum(layer.self_attn.k_proj.out_features for layer in layers),
        bytes_each=dtype.itemsize,
    )


def rates(workload: Workload) -> tuple[float, float]:
    """The best FLOPs a second of a square product, and the best bytes a second of reading 1 GiB."""

    def best(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            work().flatten()[0].item()  # which waits for the device
            times.append(time.perf_counter() - start)
        return min(times)

    side = 2048 if workload.device == "cpu" else 8192
    square = torch.randn(side, side, dtype=getattr(torch, workload.dtype), device=workload.device)
    large = torch.ones(2**28, device=workload.device)
    return 2 * side**3 / best(lambda: square @ square), large.nbytes / best(large.sum)
