import pytest
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from mmrl import GRPO, MMRLError
from tests.helpers import fit, make_module


def own(tiny, returned, **options):
    class Own(GRPO):
        def configure_optimizers(self):
            return returned(SGD([weight for weight in self.parameters() if weight.requires_grad], 0.6))

    return make_module(Own, tiny(), max_new_tokens=1, **options)


def alone(optimizer):
    return optimizer


def halving(optimizer):
    return {"optimizer": optimizer, "lr_scheduler": StepLR(optimizer, 1, 0.5)}


@pytest.mark.parametrize(
    ("returned", "options", "rates"),
    [(alone, {}, [0.6, 0.6, 0.6]), (alone, {"warmup_steps": 2}, [0.2, 0.4, 0.6]), (halving, {}, [0.6, 0.3, 0.15])],
)
def test_a_subclass_may_return_its_own_optimiser_and_the_rate_goes_on_after_a_resume(
    tiny, tmp_path, returned, options, rates
):
    first = own(tiny, returned, **options)
    metrics = fit(first, 1).metrics
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    metrics += fit(own(tiny, returned, **options), 3, ckpt_path=tmp_path / "last.ckpt").metrics
    assert [step["train/learning_rate"] for step in metrics] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("returned", "options", "message"),
    [
        (halving, {"lr_decay": "cosine"}, "would have no effect"),
        (lambda optimizer: [optimizer, optimizer], {}, "one optimiser"),
        (lambda optimizer: ([optimizer], [ReduceLROnPlateau(optimizer)]), {}, "with no metric"),
    ],
)
def test_what_cannot_be_honoured_is_rejected(tiny, returned, options, message):
    with pytest.raises(MMRLError, match=message):
        fit(own(tiny, returned, **options))
