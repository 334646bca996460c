import json
import math
import re
import socket
import threading
from base64 import b64decode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmrl.rewards import Completion, ModelJudge
from mmrl.utils.errors import ConfigError, RewardError
from tests.mmrl.rewards.answers import answers, record, run

KEY = "made-up-key-123"


class Judge(BaseHTTPRequestHandler):
    """Does what the answer says: each word is for one try, and the last is for all later ones."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        content = body["messages"][0]["content"]
        script = re.search(r"<response>(.*)</response>", str(content))[1].split("|")
        action = script[min(sum(seen[2] == body for seen in self.server.seen), len(script)) - 1]
        with suppress(ConnectionError):
            self.act(action)

    def act(self, action):
        if action == "hang":
            self.server.done.wait()
        elif action == "dribble":
            self.reply(200, "")
            while not self.server.done.wait(0.05):
                self.wfile.write(b"\n")
        elif action == "html":
            self.reply(200, "<html>")
        elif action.startswith("http"):
            self.reply(int(action[4:]), f"Refused {self.headers['Authorization']}")
        elif action != "drop":
            self.reply(200, json.dumps({"choices": [{"message": {"role": "assistant", "content": action}}]}))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.seen, server.done = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def test_verdicts_are_read_and_equal_answers_share_a_request(server):
    judge = ModelJudge(server.url, "judge-7b", max_score=10, api_key_env="JUDGE_KEY", request={"max_tokens": 9})
    texts = ["Not score: 1 but **Score:** 10", "7.5", '{"score": 2}', "Score: 4/10.", "7.5"]
    rollouts, counts = run(judge, answers(texts, [record("42", "How many {{ jars }}?")]))
    assert rollouts.reward.tolist() == pytest.approx([1, 0.75, 0.2, 0.4, 0.75])
    assert (counts, len(server.seen)) == ({"model_judge/failures": 0}, 4)
    path, authorization, body = server.seen[0]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("judge-7b", 0, 9)
    assert "<question>How many {{ jars }}?</question>\n<reference>42</reference>" in body["messages"][0]["content"]


def test_a_prompt_of_ones_own_with_pictures_and_no_key(server):
    judge = ModelJudge(server.url, "m", "{{ columns.rubric }} <response>{{ response }}</response>", show_media=True)
    assert judge([Completion("1", record(rubric="Be kind."), thumbnails=[b"jpeg"])]) == [1]
    ((_, authorization, body),) = server.seen
    image, text = body["messages"][0]["content"]
    assert b64decode(image["image_url"]["url"].removeprefix("data:image/jpeg;base64,")) == b"jpeg"
    assert (text["text"], authorization) == ("Be kind. <response>1</response>", None)
    with pytest.raises(RewardError, match=r"record '\?': the prompt .* failed with UndefinedError"):
        judge([Completion("1", record())])


def test_passing_faults_are_retried(server):
    texts = [f"{fault}|1" for fault in ("http429", "http503", "hang", "dribble", "drop", "html")]
    rollouts, counts = run(ModelJudge(server.url, "m", timeout=1), answers(texts))
    assert (rollouts.reward.tolist(), counts) == ([1] * 6, {"model_judge/failures": 0})
    assert len(server.seen) == 12


def test_lasting_faults_are_counted_and_score_nothing(server):
    texts = ["1", "http500", "hang", "http400", "I cannot tell", "Score: 7"]
    with pytest.warns(UserWarning, match=r"no verdict on the answer 'http500'.*Refused Bearer \[key\]") as warned:
        rollouts, counts = run(
            ModelJudge(server.url, "m", api_key_env="JUDGE_KEY", timeout=0.5, retries=1), answers(texts)
        )
    assert rollouts.reward.tolist() == pytest.approx([1] + [math.nan] * 5, nan_ok=True)
    assert (counts, len(warned), len(server.seen)) == ({"model_judge/failures": 5}, 1, 8)


@pytest.mark.parametrize("status", [401, 404, 302, 400])
def test_a_wrong_set_up_stops_the_run_without_showing_the_key(server, status):
    with pytest.raises(RewardError, match=rf"HTTP {status} Refused Bearer \[key\]"):
        run(ModelJudge(server.url, "m", api_key_env="JUDGE_KEY"), answers([f"http{status}"]))
    assert len(server.seen) == 1


def test_a_server_that_is_not_listening_stops_the_run(server):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RewardError, match="gave no verdict on its first answers"):
            run(ModelJudge(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "m", retries=0), answers(["1"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "judge/v1"}, "must start with http"),
        ({"url": f"http://me:{KEY}@judge.invalid/v1"}, "cannot hold a password"),
        ({"url": f"http://judge.invalid/v1?key={KEY}"}, "cannot hold a password or a query"),
        ({"api_key_env": KEY}, "never the key itself"),
        ({"prompt": "{{ respons }}"}, "uses respons"),
        ({"prompt": "{response}"}, "never shows it the answer"),
        ({"prompt": "{{ response"}, "not valid Jinja"),
    ],
)
def test_wrong_options_are_refused(server, options, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        ModelJudge(**{"url": server.url, "model": "m", **options})
    assert KEY not in str(refusal.value)


def test_a_run_sends_the_key_and_writes_it_nowhere(server, project, mmrl):
    prompt = "<response>{{ response | length % 2 }}</response>"
    options = {"url": server.url, "model": "m", "prompt": prompt, "api_key_env": "JUDGE_KEY"}
    rewards = json.dumps([{"class_path": "ModelJudge", "init_args": options}])
    status, printed = mmrl("fit", "--config", "run.yaml", "--model.rewards", rewards, "--trainer.max_steps", 1)
    assert status == 0, printed
    assert {authorization for _, authorization, _ in server.seen} == {f"Bearer {KEY}"}
    written = b"".join(path.read_bytes() for path in (project / "runs").rglob("*") if path.is_file())
    assert b"JUDGE_KEY" in written
    assert KEY.encode() not in written + printed.encode()
