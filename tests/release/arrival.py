"""A callback for a resumed run, which saves what the run holds before its first update."""

import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor


def _whole(values):
    return values.full_tensor() if isinstance(values, DTensor) else values


class Arrival(Callback):
    def on_train_start(self, trainer, pl_module):
        state = trainer.optimizers[0].state
        found = {f"weight/{name}": _whole(values) for name, values in pl_module.state_dict().items()}
        for name, weight in pl_module.named_parameters():
            found |= {f"{key}/{name}": _whole(values) for key, values in sorted(state.get(weight, {}).items())}
        torch.save((trainer.global_step, found), f"arrived.{trainer.global_rank}.pt")
