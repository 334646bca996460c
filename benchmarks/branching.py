"""Times three ways to sample the same branches, in one run.

    python benchmarks/branching.py [--workloads image video long] [--model NAME] [--device cuda] [--dtype bfloat16]

The work is MonteCarloCredit's: 8 answers to each prompt, each cut at 3 points, with 4 branches from each point up to
the answer's length. All three ways find the vision features cached, and decode in batches with the same kernels.

- shared: NativeSampler.branch. Each prompt and each answer runs once.
- from the start: the baseline. Each branch is a prompt of its own, which is prefilled. It then decodes as above.
- generic: Sampler.branch, as other samplers have it. It prefills each point once, and runs all to the longest limit.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from tabulate import tabulate
from workloads import MODEL, WORKLOADS, Workload

from mmrl.policy.loading import load_adapter, load_policy
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.speedups.kernels import set_cudnn_attention
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers import NativeSampler, Sampler
from mmrl.samplers.branches import Branch

POINTS, BRANCHES = 3, 4


def ways(policy: Policy, workload: Workload) -> dict[str, Callable[[], Rollouts]]:
    samples = map(workload.sample, range(workload.prompts))
    prompts = [policy.adapter.prepare(each, each.images, each.videos) for each in samples]
    length, sampler = workload.answer_tokens, NativeSampler()
    sampling = Sampling(workload.answers, 1.0, length, length)
    answers = sampler(policy, prompts, sampling)
    branches = [
        Branch(prompts[index], ids[: length * point // (POINTS + 1)], BRANCHES, seed=row)
        for row, (index, ids) in enumerate(zip(answers.group.tolist(), answers.completion_ids.tolist(), strict=True))
        for point in range(1, POINTS + 1)
    ]
    apart = [Branch(each.context(), [], 1, n, length - len(each.start)) for each in branches for n in range(BRANCHES)]
    return {
        "shared": partial(sampler.branch, policy, branches, sampling),
        "from the start": partial(sampler.branch, policy, apart, sampling),
        "generic": partial(Sampler.branch, sampler, policy, branches, sampling),
    }


def timed(way: Callable[[], Rollouts], device: str) -> tuple[float, Rollouts]:
    """On a CPU, the process's own seconds, which other work on the machine does not add to."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    start, found = clock(), way()
    found.lengths.tolist()  # waits for the device
    return clock() - start, found


def measure(policy: Policy, workload: Workload, repeats: int) -> dict[str, float]:
    own = ways(policy, workload)
    seconds: dict[str, list[float]] = {name: [] for name in own}
    found = {}
    for _ in range(repeats):
        for name, way in own.items():
            took, found[name] = timed(way, workload.device)
            seconds[name].append(took)
    if len(counts := {int(each.sampled.sum()) for each in found.values()}) > 1:
        raise SystemExit(f"The ways sampled different numbers of tokens: {counts}.")
    times = {name: median(each) for name, each in seconds.items()}
    return {
        "prompt tokens": len(found["shared"].prompts[0]),
        "answer tokens": workload.answer_tokens,
        "branches": len(found["shared"]),
        **{f"{name}, s": took for name, took in times.items()},
        **{f"{name} / shared": took / times["shared"] for name, took in times.items() if name != "shared"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["image", "video", "long"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--prompts", type=int, help="default: 1 on a CPU, and 4 on a GPU")
    parser.add_argument("--repeats", type=int, default=1, help="the median of this many is given")
    args = parser.parse_args()
    prompts = args.prompts or (1 if args.device == "cpu" else 4)
    given = {"model": args.model, "device": args.device, "dtype": args.dtype, "prompts": prompts}
    workloads = {name: replace(WORKLOADS[name], **given) for name in args.workloads}
    warm_up = Workload(1, 4 if args.device == "cpu" else 32, answers=1 if args.device == "cpu" else 8, **given)
    set_cudnn_attention(False)  # as in a run
    adapter = load_adapter(args.model, warm_up.processor)
    policy = load_policy(args.model, adapter, PolicyOptions(), getattr(torch, args.dtype)).to(args.device)
    measure(policy, replace(warm_up, prompts=1), 1)
    rows = [{"workload": name, **measure(policy, each, args.repeats)} for name, each in workloads.items()]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
