"""From random weights to a model that can do both tasks, but has learnt three bad habits for RL to mend."""

from pathlib import Path

from . import protocol, tasks
from .runs import Job, Workers

_ENOUGH = 0.3


def warm_start(workers: Workers) -> None:
    """Leaves the model in ``protocol.MODEL``."""
    if protocol.MODEL.exists():
        return
    from mmrl.cli import main

    from .model import save_random_model

    save_random_model(Path("warm/random"))
    naming = tasks.write(
        protocol.DATA / "naming.jsonl", tasks.naming_records(protocol.SPLITS["warm"][0], protocol.DATA)
    )
    first = _config(
        {"model_name": "warm/random", "learning_rate": 1e-3, "warmup_steps": 10, "freeze_vision": False},
        {"train": str(naming), "batch_size": 25},
        {"max_steps": 100},
    )
    # The order task is the later to be learnt, and when that starts depends on rounding.
    stop = {"monitor": "val/pass@1", "mode": "max", "stopping_threshold": _ENOUGH, "patience": 1000}
    second = _config(
        {"model_name": "warm/naming/checkpoints/last.ckpt", "learning_rate": 1.5e-3, "warmup_steps": 20},
        {
            "train": [protocol.records("warm", task) for task in tasks.TASKS],
            "val": protocol.records("warm-val", "order"),
            "batch_size": 16,
        },
        {
            "max_steps": 2000,
            "val_check_interval": 50,
            "check_val_every_n_epoch": None,
            "callbacks": [protocol.part("EarlyStopping", **stop)],
        },
    )
    # What is left to learn from right answers alone comes too slowly for a short run to tell methods apart.
    habits = {"model_name": "warm/tasks/checkpoints/last.ckpt", "learning_rate": 1e-3, "freeze_vision": False}
    third = _config(
        habits | {"warmup_steps": 10, "lr_decay": "linear"},
        {"train": protocol.records("habits"), "batch_size": 16},
        {"max_steps": 250},
    )
    for name, config in {"naming": first, "tasks": second, "habits": third}.items():
        workers.run([Job(Path("warm", name), "fit", config)])
    main(["export", "warm/habits/checkpoints/last.ckpt", str(protocol.MODEL)])


def _config(model: dict, data: dict, trainer: dict) -> dict:
    return {
        "model": protocol.part("SFT", **protocol.MODEL_OPTIONS | model),
        "data": protocol.part("VideoDataModule", **protocol.DATA_OPTIONS | data),
        "trainer": protocol.TRAINER_OPTIONS | trainer,
    }
