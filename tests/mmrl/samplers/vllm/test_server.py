import json
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import torch

from mmrl.samplers import VLLMServerSampler
from mmrl.samplers.vllm import server
from mmrl.utils.errors import MMRLError


def test_a_server_cannot_be_used_without_vllm(project, mmrl, without_vllm):
    words = ["--model.sampler", "VLLMServerSampler", "--model.sampler.url", "http://127.0.0.1:8000"]
    status, printed = mmrl("fit", "--config", "run.yaml", *words)
    assert status == 1
    assert "vLLM is not installed. Run `pip install '.[vllm]'`" in printed
    assert "Traceback" not in printed
    assert "Loading weights" not in printed


def test_weights_are_held_a_file_at_a_time(monkeypatch):
    monkeypatch.setattr(server, "_FILE_BYTES", 32)
    weights = [(name, torch.ones(size)) for name, size in {"a": 4, "b": 4, "c": 20, "d": 1}.items()]
    assert [list(part) for part in server._in_files(weights)] == [["a", "b"], ["c"], ["d"]]


def test_a_weights_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    sampler = VLLMServerSampler("http://127.0.0.1:8000", str(tmp_path / "file/weights"))
    with pytest.raises(MMRLError, match=r"Set --model\.sampler\.weights_dir"), sampler._folder():
        pass


@contextmanager
def replying(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        thread = Thread(target=own.handle_request)
        thread.start()
        yield f"http://127.0.0.1:{own.server_port}"
        thread.join()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, json.dumps({"detail": "Not Found"}), r"rejected /collective_rpc \(404: .*VLLM_SERVER_DEV_MODE=1"),
        (200, "<html>", "gave no usable reply"),
        (200, "{}", "gave no usable reply"),
        (200, "", "gave no usable reply"),
    ],
)
def test_a_server_of_another_kind(status, body, message):
    with replying(status, body) as url, pytest.raises(MMRLError, match=message):
        VLLMServerSampler(url)._client.call("mmrl_describe")


@pytest.mark.parametrize("listens", [False, True], ids=["down", "silent"])
def test_a_server_that_does_not_answer(listens):
    with socket.create_server(("127.0.0.1", 0)) if listens else socket.socket() as own:
        if not listens:
            own.bind(("127.0.0.1", 0))
        sampler = VLLMServerSampler(f"http://127.0.0.1:{own.getsockname()[1]}/v1", timeout=0.1)
        with pytest.raises(MMRLError, match=r"gave no usable reply .* that it is up"):
            sampler._client.call("mmrl_describe")
