import pytest
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

from mmrl import GRPO, MMRLError
from tests.helpers import fit, make_module, read_metrics


@pytest.mark.parametrize(
    ("interval", "minibatches", "rates"),
    [(None, 1, {1: 0.1, 2: 0.2}), ("epoch", 1, {1: 0.1, 2: 0.2}), ("step", 2, {2: 0.1, 4: 0.3})],
)
def test_the_learning_rate_monitor_logs_at_the_steps_of_the_other_metrics(tiny, tmp_path, interval, minibatches, rates):
    module = make_module(GRPO, tiny(), max_new_tokens=1, learning_rate=0.4, warmup_steps=3, minibatches=minibatches)
    options = {"logger": CSVLogger(tmp_path, "", ""), "log_every_n_steps": 1}
    fit(module, 2 * minibatches, callbacks=[LearningRateMonitor(interval)], **options)
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows if "train/reward" in row] == list(rates)
    assert {row["step"]: row["lr-AdamW"] for row in rows if "lr-AdamW" in row} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("option", "ours"), [("gradient_clip_val", "max_grad_norm"), ("accumulate_grad_batches", "batch_size")]
)
def test_a_trainers_option_that_cannot_work_names_ours_in_python_too(tiny, option, ours):
    with pytest.raises(MMRLError, match=f"{option}.*{ours}"):
        fit(make_module(GRPO, tiny()), **{option: 2})
