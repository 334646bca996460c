"""Times a whole training step of mmrl and of TRL's GRPOTrainer, in one run, beside the floor.

    python benchmarks/step_time.py [--workloads image video long] [--model NAME] [--device cuda] [--dtype bfloat16]

Each trainer has a process of its own, so that its peak memory is its own, and only one works at a time. On a CPU they
take their steps in turn, so that a machine whose speed drifts treats them alike. Each has a GPU's memory to itself.
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from workloads import MODEL, WORKLOADS, Workload

# What is timed beside GRPO: a method, and what it changes in the workload.
BESIDE = {
    "image": {"PEPO": ("PEPO", {})},
    "video": {"VideoKTR": ("VideoKTR", {}), "GRPO, 16 answers": ("GRPO", {"answers": 16})},
}
TEN_TIMES = {"image": "answer_tokens", "video": "frames"}
# What must be the same for TRL and mmrl, or the times say nothing.
SAME = ("trainable_weights", "dtype", "vision_tokens", "answer_tokens")
PHASES = ("time/sample", "time/signals", "time/update")

Reports = dict[str, list[dict]]


class Worker:
    """A process of trainers.py, which imports one trainer's libraries and waits for work."""

    def __init__(self, trainer: str) -> None:
        self.trainer = trainer
        command = [sys.executable, str(Path(__file__).with_name("trainers.py")), trainer]
        self.process = subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.stop)

    def ask(self, job: object = None) -> dict:
        """Have it begin a job, or go on with one, until its next report."""
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.trainer} stopped; its error is above.")
        return json.loads(line)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


# With --reuse-processes, those that wait for their next workload, by trainer.
IDLE: dict[str, Worker] = {}


def take_turns(jobs: dict[str, tuple[str, Workload]], timed: int) -> Reports:
    """Start the trainers, and have each take one step in turn. Returns what each reported of each step."""
    if len(jobs) > 1 and (IDLE or any(workload.device == "cuda" for _, workload in jobs.values())):
        return {name: take_turns({name: job}, timed)[name] for name, job in jobs.items()}
    names, workers = list(jobs), {}
    reports: Reports = {name: [] for name in names}
    for step in range(timed + 1):
        for name in names[step % len(names) :] + names[: step % len(names)]:
            trainer, workload = jobs[name]
            if not step:
                workers[name] = IDLE.get(trainer) or Worker(trainer)
            reports[name].append(workers[name].ask(None if step else [asdict(workload), timed + 1]))
            print(f"{name} step {step}: {reports[name][-1]['seconds']:.2f} s", file=sys.stderr)
    for worker in workers.values():
        if worker not in IDLE.values():
            worker.stop()
        elif worker.ask()["held_gib"] > 1:  # which would count toward its next peak
            worker.stop()
            del IDLE[worker.trainer]
    return {name: each[1:] for name, each in reports.items()}  # the first step also pays for starting up


def measure(name: str, workload: Workload, options: argparse.Namespace) -> list[Reports]:
    """GRPO takes turns with TRL, and then with mmrl's other methods. All together would not fit in memory."""
    grpo = {"GRPO": ("GRPO", workload)}
    without = options.without + ["TRL"] * workload.as_video
    yardsticks = {label: (label, workload) for label in ("TRL", "floor") if label not in without}
    others = {} if "others" in options.without else BESIDE.get(name, {})
    beside = {label: (method, replace(workload, **changes)) for label, (method, changes) in others.items()}
    if "TRL" in yardsticks:
        rounds = [take_turns(yardsticks | grpo, options.trl_steps or options.steps)]
        for key in SAME:
            values = {each: {step[key] for step in rounds[0][each]} for each in ("TRL", "GRPO")}
            if len(set.union(*values.values())) > 1:
                raise SystemExit(f"The trainers did not do the same work. {key}: {values}")
        rounds += [take_turns(grpo | beside, options.steps)] if beside else []
    else:
        rounds = [take_turns(yardsticks | grpo | beside, options.steps)]
    if options.ten_times and (field := TEN_TIMES.get(name)):
        larger = replace(workload, **{field: 10 * getattr(workload, field)})
        rounds.append(take_turns({f"GRPO, 10 times the {field.replace('_', ' ')}": ("GRPO", larger)}, 1))
    return rounds


def print_table(name: str, rounds: list[Reports], prompts: int) -> None:
    def spread(values: list[float], digits: int) -> str:
        return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    print(f"\n{name}: " + ", ".join(f"{key} {rounds[0]['GRPO'][0][key]}" for key in SAME))
    if floor := rounds[0].get("floor"):
        flops, bandwidth = (median(step[key] for step in floor) / 1e9 for key in ("flops", "bandwidth"))
        print(f"The floor is at {flops:.0f} GFLOP/s and {bandwidth:.0f} GB/s.")
    print("\n| Trainer | Tokens, P + GT | Seconds a step | Against mmrl GRPO | Sample + signals + update ", end="")
    print("| Answer tokens a second | Share of peak FLOPs | Peak GiB |\n" + "|---" * 8 + "|")
    for reports in rounds:
        base = [step["seconds"] for step in reports.get("GRPO", [])]
        for label, steps in reports.items():
            times, last = [step["seconds"] for step in steps], steps[-1]
            ratios = [own / other for own, other in zip(times, base, strict=False)]
            phases = [f"{median(step.get(key, 0) for step in steps):.2f}" for key in PHASES if PHASES[0] in last]
            # The work that the step needs, and not what a trainer repeats. It is known for GRPO on this workload.
            share = floor[0]["work"] / median(times) / (1e9 * flops) if floor and label in ("TRL", "GRPO") else None
            cells = [
                label if label in ("TRL", "floor") else f"mmrl {label}",
                f"{prompts * last['prompt_tokens']} + {last['answer_tokens']}" if "prompt_tokens" in last else "",
                spread(times, 1 if median(times) >= 5 else 3),
                "1" if label == "GRPO" else spread(ratios, 2) if ratios else "",
                " + ".join(phases),
                f"{last['answer_tokens'] / median(times):.0f}" if "answer_tokens" in last else "",
                f"{share:.1%}" if share else "",
                f"{last['peak_gib']:.2f}" if "peak_gib" in last else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["image", "video", "long"])
    parser.add_argument("--model", default=MODEL, help="a Hugging Face Hub id, or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is dropped")
    parser.add_argument("--trl-steps", type=int, help="fewer for the turns with TRL, whose steps are long")
    parser.add_argument("--ten-times", action="store_true", help="also a step at ten times the answer length or frames")
    parser.add_argument("--without-trl", dest="without", action="append_const", const="TRL", default=[])
    parser.add_argument("--without-floor", dest="without", action="append_const", const="floor")
    parser.add_argument("--without-other-methods", dest="without", action="append_const", const="others")
    parser.add_argument("--reuse-processes", action="store_true", help="start each trainer once; spoils a CPU's peaks")
    parser.add_argument("--json", type=Path, help="also write every step's figures here")
    options = parser.parse_args()

    # With several GPUs in sight, TRL's trainer would take them all, through DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if options.reuse_processes:
        IDLE.update(
            {trainer: Worker(trainer) for trainer in ("TRL", "floor", "GRPO") if trainer not in options.without}
        )
    found = {}
    for name in options.workloads:
        workload = replace(WORKLOADS[name], model=options.model, device=options.device, dtype=options.dtype)
        found[name] = measure(name, workload, options)
        print_table(name, found[name], workload.prompts)
        if options.json:
            options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
