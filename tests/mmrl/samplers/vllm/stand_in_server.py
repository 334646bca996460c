"""A stand-in for ``vllm serve``, on this machine's loopback. It runs no model, and says nothing of vLLM itself."""

import json
import random
import sys
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from threading import Thread
from types import SimpleNamespace

import pytest
from lightning.pytorch import Callback
from transformers import AutoConfig

from mmrl.samplers import VLLMServerSampler
from mmrl.samplers.vllm.worker import model_kind


def at_random(ids, settings, version):
    """Completions that depend on the request alone. Each log-prob tells the version of the weights."""
    stream, end = random.Random(repr((ids, settings.get("seed")))), settings.get("stop_token_ids", [0])[0]
    rows = [stream.choices(range(31, 200, 5), k=stream.randrange(settings["max_tokens"])) for _ in range(settings["n"])]
    return [([*row, end], -5 - version / 8) for row in rows]


@contextmanager
def as_if_installed():
    """For text alone. Media would need vLLM's own encoder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None), __version__="0.35"))
        yield


@contextmanager
def serve(model, generate=at_random):
    """Gives its address. ``generate`` gives each completion's ids, and one log-prob for all of them."""
    engine = {"kind": model_kind(AutoConfig.from_pretrained(model)), "model": "", "version": "0.35"}
    engine |= {"logprobs_mode": "processed_logprobs", "normalises": False, "max_model_len": 512, "dtype": "float32"}
    engine |= {"stamp": "none 0", "fault": None, "quantization": None, "logp_before_truncation": True}

    def generated(ids, settings):
        rows = generate(ids, {"n": 1} | settings, int(engine["stamp"].split()[1]))
        choices = [
            {"index": index, "token_ids": row, "logprobs": {"content": [{"logprob": logp}] * len(row)}}
            for index, (row, logp) in enumerate(rows)
        ]
        return {"prompt_token_ids": ids, "choices": choices}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            engine["stamp"] = body["args"][1] if body.get("method") == "mmrl_load" else engine["stamp"]
            reply = {"results": [engine], "success": True}
            reply = generated(body["token_ids"], body["sampling_params"]) if "token_ids" in body else reply
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Served(Callback):
    """Rank 0 serves for all the ranks of a run. The completions depend on the updates that the weights have had."""

    def setup(self, trainer, module, stage):
        def generate(ids, settings, version):
            return at_random([*ids, self.done + version], settings, 0)

        self.done, self.running = 0, ExitStack()
        self.running.enter_context(as_if_installed())
        url = self.running.enter_context(serve(module.origin.name, generate)) if trainer.is_global_zero else None
        module.sampler = VLLMServerSampler(trainer.strategy.broadcast(url))

    def on_train_start(self, trainer, module):
        self.done = trainer.global_step - module.policy.version

    def teardown(self, trainer, module, stage):
        module.sampler.close()
        trainer.strategy.barrier()
        self.running.close()
