"""All that was fixed before any two methods were compared.

- A run trains on both tasks together. The measure is its greedy accuracy on their test records, after the last step.
- Each method is compared with GRPO, which makes 8 comparisons. A difference counts only if its interval, widened for
  that number by Bonferroni's rule, leaves out 0. All else is description.
- Each method gets one run at each learning rate, with a seed and records that the study does not use, and keeps the
  rate with the higher accuracy. Nothing else is tuned.
- Every run has the same number of completions and updates. So VPPO and PGPO do without dynamic sampling.
- Seeds run in order. If time runs out, only the seeds that every method has finished are reported.
"""

from pathlib import Path
from statistics import fmean

from . import tasks

MODEL, DATA = Path("model"), Path("data")
STEPS, PROMPTS, GROUP = 12, 16, 8
SEEDS, TUNING_SEED, PILOT_SEED = 10, 100, 200
PILOT_STEPS, PILOT_RATES = 15, (1e-4, 2e-4, 4e-4)
RATES = (2.5e-4, 5e-4)  # in STEPS, these go as far as the pilot's two best
SLIPS = 0.8
AUDIT_RECORDS = 48
AUDIT = ("--completions", "2", "--branches", "8", "--budget", "10000000")

# Each split's scans, and its records of each task. The warm start, RL, tuning and the test share no scan.
_WARM, _RL, _VAL, _TEST = range(800), range(800, 1297), range(1297, 1497), range(1497, 1797)
SPLITS = {
    "warm": (_WARM[:200], 8000),
    "habits": (_WARM, 2000),
    "warm-val": (_VAL, 200),
    "pilot": (_RL, 240),
    "pilot-val": (_VAL, 200),
    "tuning": (_RL, 240),
    "tuning-val": (_VAL, 200),
    "study": (_RL, 240),
    "study-val": (_TEST, 200),
}


def part(name: str, **options: object) -> dict:
    return {"class_path": name, "init_args": options}


def own(name: str, **options: object) -> dict:
    return part(f"{__package__}.parts.{name}", **options)


MODEL_OPTIONS = {
    "rewards": [own("FinalAnswer")],
    "max_new_tokens": 64,
    "feature_cache_gb": 0,  # on a CPU, the cache has each frame encoded by itself
    "speedups": {"compile": False},
}
DATA_OPTIONS = {"num_frames": tasks.COUNT, "val_batch_size": 500, "num_workers": 0}
TRAINER_OPTIONS = {"devices": 1, "num_sanity_val_steps": 0, "enable_progress_bar": False}

# A method's class, its options and its callbacks. The controllers have the strengths of docs/entropy.md, and hold the
# first step's entropy, since most of it lies in the choice of words and would not fall to a lower target.
Method = tuple[str, dict, list[dict]]
METHODS: dict[str, Method] = {
    "GRPO": ("GRPO", {}, []),
    "PEPO": ("PEPO", {}, []),
    "VideoKTR": ("VideoKTR", {}, []),
    "VPPO": ("VPPO", {"dynamic_sampling": False}, []),
    "PGPO": ("PGPO", {"dynamic_sampling": False}, []),
    "AdaptiveEntropyBonus": ("GRPO", {}, [part("AdaptiveEntropyBonus", target_share=1.0, step=0.1, max_coef=0.2)]),
    "STARE": ("GRPO", {}, [part("STARE", target_share=1.0, fraction=0.2, positive_weight=5.0)]),
}


def with_best_rules(audits: list[dict]) -> dict[str, Method]:
    """The methods, and GRPO with each of the two rules whose top fifth holds most true credit, over both tasks.

    The main methods' rules are there already, and MonteCarloCredit samples more completions than the budget allows.
    """
    rules = set.intersection(*(set(each["scores"]) for each in audits))
    rules -= {"MonteCarloCredit", *(f"{name}Credit" for name in METHODS)}
    shares = {
        rule: fmean(each["scores"][rule]["top_fifth_share"]["value"] for each in audits) for rule in sorted(rules)
    }
    best = sorted(shares, key=shares.get, reverse=True)[:2]
    return METHODS | {rule: ("GRPO", {"credit": [part(rule)]}, []) for rule in best}


def records(split: str, *names: str) -> str:
    """The path of a split's records of some tasks, or by default of both."""
    names = names or tuple(tasks.TASKS)
    slips = SLIPS if split == "habits" else 0
    lines = (line for name in names for line in tasks.records(name, split, *SPLITS[split], DATA, slips))
    return str(tasks.write(DATA / f"{'-'.join(names)}-{split}.jsonl", lines))


def config(split: str, method: Method, rate: float, seed: int, steps: int) -> dict:
    kind, options, callbacks = method
    model = {"model_name": str(MODEL), "group_size": GROUP, "learning_rate": rate, "lr_decay": "linear"}
    data = {"train": records(split), "val": records(f"{split}-val"), "batch_size": PROMPTS}
    model |= {"micro_batch_tokens": 2048}
    trainer = {"max_steps": steps, "enable_checkpointing": False, "callbacks": [*callbacks, own("CpuSeconds")]}
    return {
        "seed_everything": seed,
        "model": part(kind, **MODEL_OPTIONS | model | options),
        "data": own("PreparedOnce", **DATA_OPTIONS | data),
        "trainer": TRAINER_OPTIONS | trainer,
    }
