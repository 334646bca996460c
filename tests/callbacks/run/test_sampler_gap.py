from types import SimpleNamespace

import pytest
from mmrl.callbacks import SamplerGapMonitor


def bound_after(monitor, gap):
    monitor.on_train_batch_end(SimpleNamespace(callback_metrics={"train/sampler_gap": gap}, global_step=1), None)
    return monitor.bound


def test_it_warns_when_the_gap_has_grown():
    monitor = SamplerGapMonitor()
    assert bound_after(monitor, 0.01) == 0.04
    with pytest.warns(UserWarning, match="by 0.050 a token, above 0.040"):
        assert bound_after(monitor, 0.05) == 0.1


@pytest.mark.parametrize(("growth", "keys", "bound"), [(4, None, 0.04), (3, None, 0.06), (3, ["bound"], 0.04)])
def test_a_resumed_run_keeps_the_bound_unless_the_options_have_changed(growth, keys, bound):
    before, after = SamplerGapMonitor(), SamplerGapMonitor(growth=growth)
    bound_after(before, 0.01)
    state = before.state_dict()
    after.load_state_dict({key: state[key] for key in keys or state})
    assert bound_after(after, 0.02) == bound
