"""Two steps of each main method, on every family."""

import pytest
from torch.utils.data import DataLoader

from mmrl.modules import GRPO, PEPO, PGPO, VPPO, VideoKTR
from tests.helpers import clip, fit, make_module, picture, sample
from tests.tiny import ALL_FAMILIES, PADDED_FAMILIES, TEXT_MODELS, VIDEO_FAMILIES

pytestmark = pytest.mark.usefixtures("loaded_once")
RUNS = [(kind, cls) for kind in ALL_FAMILIES for cls in (GRPO, PEPO, VPPO, PGPO)]
RUNS += [(kind, VideoKTR) for kind in VIDEO_FAMILIES] + [(kind, GRPO) for kind in TEXT_MODELS]


def never_tied(completion_ids):
    return list(range(len(completion_ids)))


@pytest.mark.parametrize(("kind", "cls"), RUNS)
def test_two_steps(tiny, kind, cls):
    media = (
        {"videos": [clip(0)]} if cls is VideoKTR else {} if kind in TEXT_MODELS else {"images": [picture(0, 84, 56)]}
    )
    module = make_module(cls, tiny(kind), max_new_tokens=4, rewards=[never_tied])
    recorder = fit(module, 2, DataLoader([sample("What?", **media), sample("Hm")], batch_size=2, collate_fn=list))
    assert module.policy.path_name == ("padded" if kind in PADDED_FAMILIES else "packed")
    assert [0 < gradient.norm() < float("inf") for gradient in recorder.gradients] == [True, True]
    assert max(metrics["train/sampler_gap"] for metrics in recorder.metrics) < 1e-4
    signals = recorder.rollouts[-1].signals
    altered = [name for name in signals if name.startswith(("logp_", "kl_"))]
    assert bool(altered) == (cls not in (GRPO, PEPO))
    for name in altered:
        change = signals[name] - (signals["logp"] if name.startswith("logp") else 0)
        assert change[:3].abs().max() > 1e-4
        assert not change[3:].any()
