from types import SimpleNamespace

import torch

from mmrl.samplers import VLLMWorker
from mmrl.samplers.vllm import worker


def test_the_worker_samples_after_top_p_and_reports_the_logits_from_before_it(monkeypatch):
    class Sampler:  # takes and gives what vLLM's does, and draws the least likely token that is left
        def _sample_random(self, logits, slots, host_slots, positions, top_k, top_p, has_rows, use_fused_sampler):
            if top_p is not None:
                logits[logits < 0] = -torch.inf
            return logits.nan_to_num(neginf=9).argmin(dim=1), logits

    own = SimpleNamespace(model_runner=SimpleNamespace(sampler=Sampler()))
    monkeypatch.setattr(worker, "_reload", lambda *_: None)
    VLLMWorker.mmrl_load(own, [], "0")
    draw = own.model_runner.sampler._sample_random
    for top_p, expected in [(torch.tensor([0.95]), 1), (None, 2)]:
        token, logits = draw(torch.tensor([[2.0, 1.0, -3.0]]), 0, 0, 0, None, top_p, True, use_fused_sampler=False)
        assert (int(token), logits.tolist()) == (expected, [[2.0, 1.0, -3.0]])
