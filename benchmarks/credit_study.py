"""Does token credit help? Trains SmolVLM2 with each method on equal budgets, over several seeds.

    python benchmarks/credit_study.py [--tasks digits order] [--seeds 3] [--out runs/credit] [--plot FILE]

Every answer is forced to one length, and is right if the only number in it is the digit asked for. So one token carries
the answer, and the rest are free. Each finished run leaves a JSON file and is not repeated, so the study can be stopped
and started again at the cost of one run. `--report-only` trains nothing.
"""

import argparse
import gc
import json
from pathlib import Path

import numpy as np
from workloads import DIGITS_PROCESSOR, MODEL

# For each task: its records, its settings, and each method's own. Dynamic sampling would give a method more answers
# than the others get. With a pattern for each answer, VPPO would run the tower on eight more images for each prompt.
TASKS = {
    "digits": (
        "builtin:digits",
        {"min_new_tokens": 8, "max_new_tokens": 8},
        {
            "GRPO": {},
            "PEPO": {},
            "VPPO": {"dynamic_sampling": False, "pattern_per_answer": False},
            "PGPO": {"dynamic_sampling": False},
        },
    ),
    # With the settings above, too few of the untrained model's answers are right to learn from.
    "order": (
        "builtin:digit-order",
        {"min_new_tokens": 4, "max_new_tokens": 4, "temperature": 0.6},
        {"GRPO": {}, "VideoKTR": {}},
    ),
}
PROMPTS = 4
COMMON = {
    "processor_kwargs": DIGITS_PROCESSOR,
    "rewards": ["NumberAnswer"],
    "group_size": 8,
    "freeze_embeddings": True,
    "kl_coef": 0.0,
    "learning_rate": 1e-5,
}
COLOURS = {"GRPO": "#555555", "PEPO": "#0072b2", "VPPO": "#d55e00", "PGPO": "#009e73", "VideoKTR": "#cc79a7"}
# The frozen tower's output, which is the same in every run.
FEATURES: dict = {}


def options_of(task: str, method: str) -> dict:
    _, settings, methods = TASKS[task]
    return COMMON | settings | methods[method]


def train(task: str, method: str, seed: int, steps: int, model: str) -> dict[str, list]:
    """One run's curves. With no steps, the held-out accuracy of the model as it comes."""
    import torch
    from lightning.pytorch import Callback, Trainer, seed_everything
    from mmrl.datamodules import VideoDataModule, read_samples

    import mmrl
    from mmrl.rewards.text import one_number

    curves: dict[str, list] = {"accuracy": [], "reward": [], "credit": [], "even_credit": []}

    class Watch(Callback):
        def on_validation_start(self, trainer, module):
            module.policy.vision_encoder.stored = FEATURES

        on_train_start = on_validation_start

        def on_validation_end(self, trainer, module):
            curves["accuracy"].append([trainer.global_step, float(trainer.callback_metrics["val/pass@1"])])

        def on_train_batch_end(self, trainer, module, outputs, *_):
            rollouts, decode = outputs["rollouts"], module.policy.adapter.tokenizer.decode
            rows = rollouts.completion_ids.tolist()
            carries = torch.tensor([[one_number(decode([token])) is not None for token in row] for row in rows])
            credit = (rollouts.token_advantage.abs() * module.loss.aggregation(rollouts)).cpu()
            even = credit.mean(dim=1, keepdim=True).expand_as(credit)
            curves["reward"].append(float(rollouts.reward.mean()))
            for name, values in {"credit": credit, "even_credit": even}.items():
                curves[name].append([float(values[carries].sum()), float(values.sum())])

    seed_everything(seed)
    source = TASKS[task][0]
    records = read_samples(f"{source}@train")
    chosen = [records[index] for index in range(min(len(records), PROMPTS * max(steps, 1)))]
    data = VideoDataModule(chosen, f"{source}@val", num_frames=3, batch_size=PROMPTS, val_batch_size=25, num_workers=0)
    module = getattr(mmrl, method)(model, **options_of(task, method))
    trainer = Trainer(
        max_steps=steps,
        devices=1,
        val_check_interval=max(1, steps // 2),
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[Watch()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    if steps:
        trainer.fit(module, data)
    else:
        trainer.validate(module, data, verbose=False)
    return curves


def result(task: str, method: str, seed: int, steps: int, options: argparse.Namespace) -> dict | None:
    """A run's curves, from its file if it has finished with these settings."""
    path = options.out / (f"{task}-{method}-seed{seed}.json" if steps else f"{task}-untrained.json")
    settings = {"model": options.model, "steps": steps, **options_of(task, method)}
    if path.exists() and (stored := json.loads(path.read_text()))["settings"] == settings:
        return stored
    if options.report_only:
        return None
    print(f"Running {path.stem}", flush=True)
    found = {"settings": settings, **train(task, method, seed, steps, options.model)}
    gc.collect()  # the trainer and its model refer to each other
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(found))
    path.with_suffix(".partial").replace(path)
    return found


def print_table(runs: dict[tuple[str, str], list[dict]], before: dict[str, float]) -> None:
    def spread(values: list[float]) -> str:
        return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    def share(each: list[dict], name: str) -> str:
        return spread([np.divide(*np.sum(run[name], axis=0)) for run in each])

    print("| Task | Method | Seeds | Accuracy before | Halfway | At the end | Credit on numbers | If spread evenly |")
    print("|---|---|---|---|---|---|---|---|")
    for (task, method), each in runs.items():
        half, end = (spread([run["accuracy"][index][1] for run in each]) for index in (0, -1))
        shares = f"{share(each, 'credit')} | {share(each, 'even_credit')}"
        print(f"| {task} | {method} | {len(each)} | {before[task]:.2f} | {half} | {end} | {shares} |")


def plot(runs: dict[tuple[str, str], list[dict]], before: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2 * len(before)), layout="constrained")
    rows = dict(zip(before, figure.subplots(len(before), 2, squeeze=False), strict=True))
    for (task, method), each in runs.items():
        reward = np.array([run["reward"] for run in each])
        accuracy = np.array([[[0, before[task]], *run["accuracy"]] for run in each])
        curves = {
            "training reward": (np.arange(1, reward.shape[1] + 1), reward),
            "held-out accuracy": (accuracy[0, :, 0], accuracy[:, :, 1]),
        }
        for axes, (title, (steps, values)) in zip(rows[task], curves.items(), strict=True):
            axes.plot(steps, values.mean(axis=0), color=COLOURS[method], label=method, marker=".")
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=COLOURS[method], alpha=0.12, lw=0)
            axes.set(title=f"{task}: {title}", xlabel="Step", ylim=(0, 1))
            axes.locator_params(axis="x", integer=True)
            axes.spines[["top", "right"]].set_visible(False)
        rows[task][0].legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", default=MODEL, help="a SmolVLM model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/credit"))
    parser.add_argument("--plot", type=Path, help="also draw the curves in this file")
    parser.add_argument("--report-only", action="store_true", help="report on the runs that have finished")
    options = parser.parse_args()

    runs: dict[tuple[str, str], list[dict]] = {}
    before = {}
    for task in options.tasks:
        if untrained := result(task, "GRPO", 0, 0, options):
            before[task] = untrained["accuracy"][0][1]
            for seed in range(options.seeds):
                for method in TASKS[task][2]:
                    if found := result(task, method, seed, options.steps, options):
                        runs.setdefault((task, method), []).append(found)
    if not runs:
        raise SystemExit(f"{options.out} has no finished run with these settings.")
    print_table(runs, before)
    if options.plot:
        plot(runs, before, options.plot)


if __name__ == "__main__":
    main()
