"""A teacher behind a stand-in for ``vllm serve``, which runs a tiny text model and says nothing of vLLM itself."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.machinery import ModuleSpec
from threading import Thread
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mmrl import MMRLError, Teacher
from mmrl.distillation import AOPD, TeacherDivergence
from mmrl.records.rollouts import Sampling
from mmrl.samplers.vllm.worker import model_kind
from mmrl.signals.teacher import TeacherDistribution
from mmrl.teachers.alignment import Alignment
from mmrl.teachers.passes import Scorer
from mmrl.teachers.served import ServedTeacher
from tests.helpers import make_policy, relative_error, sample
from tests.mmrl.teachers.models import distil, save_teacher


@pytest.fixture
def served(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__spec__=ModuleSpec("vllm", None), __version__="0.35"))
    folder = save_teacher(tiny("llama"), tmp_path)
    model, size = AutoModelForCausalLM.from_pretrained(folder), len(AutoTokenizer.from_pretrained(folder))
    engine = {"kind": model_kind(model.config), "model": folder, "version": "0.35", "dtype": "float32", "stamp": None}
    engine |= {"logprobs_mode": "processed_logprobs", "normalises": False, "max_model_len": 512}

    def scored(ids, settings):
        rows = model(torch.tensor([ids])).logits[0, :, :size].log_softmax(dim=1)
        found = [None] * (start := settings["prompt_logprob_start"] + 1)
        for row, token in zip(rows[start - 1 :], ids[start:], strict=False):
            top = [token, *row.topk(settings["prompt_logprobs"]).indices.tolist()]
            found.append({index: {"logprob": row[index].item()} for index in top})
        return found

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = {"results": [engine]}
            if "token_ids" in body:
                reply = {"prompt_logprobs": scored(body["token_ids"], body["sampling_params"])}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}", engine
        server.shutdown()


@pytest.mark.parametrize("method", ["sampled", AOPD(top_k=5)])
def test_it_teaches_as_the_loaded_model_does(tiny, served, method):
    folder, url, _ = served
    there, here = (
        distil(tiny("llama"), 1, [sample("One?"), sample("Two?")], method=method, teacher=Teacher(folder, url=each))
        for each in (url, None)
    )
    assert relative_error(there.gradients[0], here.gradients[0]) < 1e-4


@pytest.mark.parametrize("beta", [0, 1])
def test_a_banned_token_among_its_likeliest_adds_nothing(tiny, beta):
    policy = make_policy(tiny())
    scorer = Scorer(Alignment(policy.adapter, policy.adapter, None), TeacherDistribution(top_k=2))
    kept, may_end = torch.tensor([[-1.0, -2.0, 50, policy.vocabulary.banned_ids[0]]]), torch.tensor([True])
    p = policy.vocabulary(torch.zeros(1, scorer.alignment.width), may_end, 1)
    q = scorer.distribution(policy, Sampling())(kept, may_end)
    both, first = (TeacherDivergence(beta, top_k=k, rest="drop").signal.compare(None, p, q) for k in (2, 1))
    torch.testing.assert_close(both, first)


def test_it_refuses_a_transcript_whose_other_turns_it_would_not_see(tiny, served):
    adapter = make_policy(tiny("llama")).adapter
    teacher = ServedTeacher(served[1], adapter, Alignment(adapter, adapter, None), None)
    with pytest.raises(MMRLError, match="scores one turn"):
        teacher.read(SimpleNamespace(inserts=[(object(),)]))


@pytest.mark.parametrize(
    ("options", "engine", "message"),
    [
        ({"method": "jsd"}, {}, "not its whole distribution"),
        ({"temperature": 0.7}, {}, "at temperature 1"),
        ({}, {"stamp": "run 3"}, "A sampler has replaced the weights"),
        ({}, {"kind": "other"}, "which is not a llama model"),
    ],
)
def test_what_it_cannot_do_is_named(tiny, served, options, engine, message):
    served[2].update(engine)
    with pytest.raises(MMRLError, match=message):
        distil(
            tiny("llama"),
            1,
            [sample("?")],
            **{"method": "sampled", **options},
            teacher=Teacher(served[0], url=served[1]),
        )
