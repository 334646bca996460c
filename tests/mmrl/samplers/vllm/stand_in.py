"""A stand-in for vLLM, which holds mmrl to the order of its calls. It runs no model, and says nothing of vLLM."""

import os
import random
import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from mmrl.samplers.vllm import shared
from mmrl.scaling import buckets


class Engine:
    """A completion depends on the request alone: its ids, pixels and seed."""

    def __init__(self, model, dtype, tensor_parallel_size, **options):
        self.dtype, self.options = dtype, options
        self.group, _ = dist.new_subgroups(tensor_parallel_size)
        self.llm_engine = self.engine_core = self.model_executor = self
        self.awake, self.weights, self.waiting = {"weights", "kv_cache"}, None, {}
        self.events, self.settings = [], []

    def sleep(self, level):
        assert self.awake
        self.awake, self.weights = set(), self.weights if level == 1 else None
        self.events.append(f"sleep {level}")

    def wake_up(self, tags):
        assert self.awake.isdisjoint(tags)
        self.awake.update(tags)

    def collective_rpc(self, method, args=()):
        if method == "mmrl_describe":
            return [{"dtype": self.dtype, "max_model_len": 1024, "logp_before_truncation": True}]
        assert "weights" in self.awake
        self.weights = {name: values.clone() for name, values in args[0]}
        self.dtypes = {values.dtype for values in self.weights.values()}
        self.events.append(f"load {args[1]}")
        return [{"fault": None}]

    def reset_prefix_cache(self):
        return True

    reset_encoder_cache = shutdown = reset_prefix_cache

    def add_request(self, name, request, settings):
        media = [(item.key, [float(each.double().sum()) for each in item.pixels.values()]) for item in request.items]
        self.waiting[name] = request.ids, media, settings
        self.settings.append(settings)

    def has_unfinished_requests(self):
        return bool(self.waiting)

    def step(self):
        assert self.weights
        assert self.awake == {"weights", "kv_cache"}
        seen = [None] * self.group.size()
        dist.all_gather_object(seen, list(self.waiting.items()), self.group)
        assert all(each == seen[0] for each in seen), "The ranks of one engine have different requests."
        name, (ids, media, settings) = self.waiting.popitem()  # so they finish out of order
        stream = random.Random(repr((ids, media, settings["seed"])))
        completions = [_completion(index, stream, settings) for index in range(settings["n"])]
        for each in completions:  # in all three layers, every token goes to the first two experts
            routes = np.tile(np.uint8([0, 1]), (len(ids) + len(each.token_ids) - 1, 3, 1))
            each.routed_experts = routes if self.options.get("enable_return_routed_experts") else None
        return [SimpleNamespace(request_id=name, finished=True, prompt_token_ids=ids, outputs=completions)]


def _completion(index, stream, settings):
    ids = [*stream.choices(range(30, 200), k=stream.randrange(settings["max_tokens"])), settings["stop_token_ids"][0]]
    return SimpleNamespace(index=index, token_ids=ids, logprobs=[{each: SimpleNamespace(logprob=-1.0)} for each in ids])


class StandIn(Callback):
    """Takes vLLM's place for a run, and checks after each validation batch that it holds the policy's weights."""

    def setup(self, trainer, module, stage):
        def start(*args, **kwargs):
            self.engine = Engine(*args, **kwargs)
            return self.engine

        vllm = SimpleNamespace(
            __spec__=ModuleSpec("vllm", None),
            LLM=start,
            EngineArgs=object,
            SamplingParams=dict,
            RequestOutputKind=SimpleNamespace(FINAL_ONLY=2),
            current_platform=SimpleNamespace(device_type=trainer.strategy.root_device.type),
            get_tp_group=lambda: SimpleNamespace(device_group=self.engine.group),
        )
        self.patches = ExitStack()
        patches = self.patches.enter_context(pytest.MonkeyPatch.context())
        for name in ("vllm", "vllm.platforms", "vllm.sampling_params", "vllm.distributed"):
            patches.setitem(sys.modules, name, vllm)
        patches.setattr(shared, "_engine_input", lambda request: request)
        patches.setattr(buckets, "BUCKET_BYTES", 2**15)  # a few tensors
        patches.setenv("GLOO_SOCKET_IFNAME", "lo")
        self.patches.enter_context(patch("mmrl.policy.policy.Policy.gathered", side_effect=AssertionError, create=True))

    def on_validation_batch_end(self, trainer, module, *_):
        dtype = getattr(torch, self.engine.dtype)
        expected = {name: values.to(dtype) for name, values in module.policy.named_weights()}
        torch.testing.assert_close(self.engine.weights, expected, atol=0, rtol=0)

    def teardown(self, trainer, module, stage):
        self.patches.close()

    def on_exception(self, trainer, module, exception):
        module.sampler.close()
        self.patches.close()


def on_a_shared_engine(**options):
    """A scenario in which ranks share engines in pairs."""
    size = min(2, int(os.environ.get("WORLD_SIZE", "1")))
    return {"callbacks": lambda: [StandIn()], "options": {"sampler": shared.VLLMSampler(0.4, None, size), **options}}
