import pytest
from lightning.pytorch import Trainer
from mmrl.callbacks import LastCheckpoint
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from tests.helpers import fit, make_module, mixed_samples


@pytest.mark.parametrize("validates", [True, False])
def test_the_last_step_is_saved_once(validates, tiny, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(Trainer, "save_checkpoint", lambda trainer, *_, **__: saved.append(trainer.global_step))
    data = ImageDataModule(mixed_samples(), mixed_samples() if validates else None, batch_size=2, num_workers=0)
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path, "num_sanity_val_steps": 0}
    fit(make_module(GRPO, tiny()), 2, data, callbacks=[LastCheckpoint(every_n_steps=1)], **options)
    assert saved == [1, 2]
