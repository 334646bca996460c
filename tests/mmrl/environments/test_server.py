"""Episodes through a stand-in for ``vllm serve``, which runs no model and says nothing of vLLM itself."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from threading import Event, Thread
from types import SimpleNamespace

from transformers import AutoConfig

from mmrl import GRPO
from mmrl.environments import Environment
from mmrl.samplers import VLLMServerSampler
from mmrl.samplers.vllm.worker import model_kind
from tests.helpers import fit, sample
from tests.mmrl.teachers.models import build, data


class Talk(Environment):
    def step(self, text):
        return "Go on."


def test_an_episode_goes_on_while_the_server_still_works_on_another(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None), __version__="0.35"))
    engine = {"kind": model_kind(AutoConfig.from_pretrained(tiny("llama"))), "model": "", "version": "0.35"}
    engine |= {"logprobs_mode": "processed_logprobs", "normalises": False, "max_model_len": 512, "dtype": "float32"}
    engine |= {"stamp": None, "fault": None, "quantization": None}
    third_turn, asked = Event(), []

    def generated(ids, settings):
        asked.append(ids)
        if ids.count(200) == 2:
            third_turn.set()
        assert len(ids) < 60 or 200 in ids or third_turn.wait(30)  # the long prompt's first turn
        own = {
            "token_ids": [200, settings.get("stop_token_ids", [0])[0]],
            "logprobs": {"content": [{"logprob": -1}] * 2},
        }
        return {"prompt_token_ids": ids, "choices": [own | {"index": n} for n in range(settings.get("n", 1))]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            engine["stamp"] = body["args"][1] if body.get("method") == "mmrl_load" else engine["stamp"]
            reply = {"results": [engine], "success": True}
            reply = generated(body["token_ids"], body["sampling_params"]) if "token_ids" in body else reply
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            sampler = VLLMServerSampler(f"http://127.0.0.1:{server.server_port}")
            module = build(
                tiny("llama"), GRPO, sampler=sampler, environment_factory=Talk, max_turns=3, max_new_tokens=9
            )
            rollouts = fit(module, data=data([sample("Long. " * 12), sample("Hi")])).rollouts[0]
        finally:
            server.shutdown()
    assert (rollouts.turn.tolist(), len(asked)) == ([[0, 0, 1, 1, 2, 2]] * 4, 1 + 2 + 8)
    assert [each.end for each in rollouts.episodes] == ["turns"] * 4
