"""Times a supervised step of mmrl and of TRL's SFTTrainer, which take their steps in turn.

python benchmarks/sft_time.py [--model NAME] [--device cuda] [--dtype bfloat16]
"""

import argparse
from statistics import median

from step_time import SAME, take_turns
from workloads import MODEL, Workload

# Each has four records a step, with questions and responses of their own.
WORKLOADS = {"an image each": {"prompts": 4, "answers": 1}, "one image for all": {"prompts": 1, "answers": 4}}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face Hub id, or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is dropped")
    options = vars(parser.parse_args())
    steps = options.pop("steps")
    for name, sizes in WORKLOADS.items():
        workload = Workload(1, 32, **sizes, **options)
        reports = take_turns({each: (each, workload) for each in ("TRL-SFT", "SFT")}, steps)
        for key in SAME:
            if len(values := {step[key] for each in reports.values() for step in each}) > 1:
                raise SystemExit(f"The trainers did not do the same work. {key}: {values}")
        theirs, ours = ([step["seconds"] for step in each] for each in reports.values())
        ratios = [first / second for first, second in zip(theirs, ours, strict=True)]
        print(
            f"{name}: TRL {median(theirs):.2f} s, mmrl {median(ours):.2f} s a step; "
            f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
