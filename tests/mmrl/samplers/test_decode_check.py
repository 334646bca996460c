import torch

from mmrl.policy.paths.kv_cache import LayerCache
from mmrl.samplers import NativeSampler
from mmrl.samplers.decode_check import decoding_gap
from tests.helpers import make_policy


@torch.no_grad()
def test_the_check_of_decoding_sees_keys_in_the_wrong_place(tiny, monkeypatch):
    arguments = (make_policy(tiny()), NativeSampler()._choose, False, False)
    assert decoding_gap(*arguments) < 1e-5
    attend = LayerCache.attend

    def from_the_other_prompt(layer, *inputs):
        return attend(layer._replace(prompt_values=layer.prompt_values.flip(1)), *inputs)

    monkeypatch.setattr(LayerCache, "attend", from_the_other_prompt)
    assert decoding_gap(*arguments) > 0.01
