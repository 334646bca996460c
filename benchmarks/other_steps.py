"""Times a step of SFT, DPO, distillation and GRPO with tools in mmrl and in TRL, which take their steps in turn.

python benchmarks/other_steps.py [--methods SFT DPO Distill Tools] [--model NAME] [--teacher NAME] [--device cuda]
"""

import argparse
from statistics import median

from step_time import SAME, take_turns
from workloads import MODEL, TEACHER, Workload

# Each has four records or completions a step.
APART, TOGETHER = {"prompts": 4, "answers": 1}, {"prompts": 1, "answers": 4}
WORKLOADS = {
    "SFT": {"an image each": APART, "one image for all": TOGETHER},
    "DPO": {"an image each": APART},
    "Distill": {"a prompt each": APART, "one prompt for all": TOGETHER},
    "Tools": {"two crops an episode": TOGETHER},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=MODEL, help="a Hugging Face Hub id, or a folder")
    parser.add_argument("--teacher", default=TEACHER, help="likewise")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is dropped")
    options = vars(parser.parse_args())
    steps = options.pop("steps")
    for method in options.pop("methods"):
        for name, sizes in WORKLOADS[method].items():
            workload = Workload(1, 32, **sizes, **options)
            reports = take_turns({each: (each, workload) for each in (f"TRL-{method}", method)}, steps)
            for key in SAME:
                if len(values := {step[key] for each in reports.values() for step in each}) > 1:
                    raise SystemExit(f"The trainers did not do the same work. {key}: {values}")
            theirs, ours = ([step["seconds"] for step in each] for each in reports.values())
            peaks = [each[-1]["peak_gib"] for each in reports.values()]
            ratios = [first / second for first, second in zip(theirs, ours, strict=True)]
            print(
                f"{method}, {name}: TRL {median(theirs):.1f} s and {peaks[0]:.1f} GiB, mmrl {median(ours):.1f} s and "
                f"{peaks[1]:.1f} GiB; {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )
