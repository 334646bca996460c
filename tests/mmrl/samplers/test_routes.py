"""The routing that vLLM reports, from a stand-in for it."""

from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest

from mmrl import GRPO, MMRLError
from mmrl.samplers import VLLMSampler
from mmrl.samplers.routes import store_reported
from mmrl.samplers.vllm import server
from tests.helpers import bare_prompt, fit, make_module
from tests.mmrl.policy.test_experts import other_model
from tests.mmrl.samplers.vllm.stand_in import StandIn


def test_an_update_takes_the_engines_routing(tiny):
    module = make_module(GRPO, tiny("qwen3_vl_moe"), sampler=VLLMSampler(replay_routing=True))
    (metrics,) = fit(module, callbacks=[StandIn()]).metrics
    assert (metrics["train/experts/idle"], metrics["train/experts/max_load"]) == (0.5, 2)


def test_a_servers_routing_is_split_at_the_prompt_and_loses_its_dense_layers():
    model, prompt, file = other_model("glm4_moe"), bare_prompt(), BytesIO()  # its first layer is dense
    routes = np.arange(16, dtype=np.uint8).reshape(4, 2, 2) % 7
    np.save(file, routes)

    def store(text):
        choice = {"index": 0, "token_ids": [5, 6, 7], "logprobs": None, "routed_experts": text}
        reply = server._reply({"prompt_token_ids": [0, 0], "choices": [choice]})
        store_reported(model, prompt, [[5, 6, 7]], reply.routed_experts)

    store(b64encode(file.getvalue()).decode())
    assert prompt.routes.prompt.tolist() == routes[:2, 1:].tolist()
    assert prompt.routes.completions[5, 6, 7].tolist() == routes[2:, 1:].tolist()
    with pytest.raises(MMRLError, match="Start a server with --enable-return-routed-experts"):
        store(None)
