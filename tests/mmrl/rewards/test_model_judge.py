import asyncio
import json
import math
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from base64 import b64decode
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmrl.rewards import Completion, ModelJudge
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import ConfigError, RewardError
from tests.mmrl.rewards.helpers import record, rollouts_of, run

KEY = "made-up-key-123"


class Judge(BaseHTTPRequestHandler):
    """Does what the completion says: each word is for one attempt, and the last is for all later ones."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        content = body["messages"][0]["content"]
        script = re.search(r"<response>(.*)</response>", str(content))[1].split("|")
        action = script[min(sum(seen[2] == body for seen in self.server.seen), len(script)) - 1]
        self.server.headers.append(self.headers)
        self.server.times.setdefault(script[0], []).append(time.time())
        with suppress(ConnectionError):
            self.act(action)

    def act(self, action):
        if action == "hang":
            self.server.done.wait()
        elif action == "dribble":
            self.reply(200, "")
            while not self.server.done.wait(0.05):
                self.wfile.write(b"\n")
        elif action == "flood":
            self.reply(200, " " * 2**25 + json.dumps({"choices": [{"message": {"content": "0"}}]}))
        elif action.startswith("quota"):
            self.reply(429, json.dumps({"error": {"message": "No credit", action[6:]: "insufficient_quota"}}))
        elif action.lower().startswith("retry-after"):
            self.reply(429, "Slow down", action.split("="))
        elif action == "html":
            self.reply(200, "<html>")
        elif action.startswith("http"):
            self.reply(int(action[4:]), f"Refused {self.headers['Authorization']}")
        elif action != "drop":
            self.reply(200, json.dumps({"choices": [{"message": {"role": "assistant", "content": action}}]}))

    def reply(self, status, text, header=("Retry-After", "0.001")):
        self.send_response(status)
        self.send_header(*header)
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
        server.headers, server.times = [], {}
        server.socket.listen(64)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def test_verdicts_are_read_and_equal_completions_share_a_request(server):
    judge = ModelJudge(server.url, "judge-7b", max_score=10, api_key_env="JUDGE_KEY", request={"max_tokens": 9})
    texts = ["Not score: 1 but **Score:** 10", "7.5", '{"score": 2}', "Score: 4/10.", "7.5"]
    rollouts, counts = run(judge, rollouts_of(texts, [record("42", "How many {{ jars }}?")]))
    assert rollouts.reward.tolist() == pytest.approx([1, 0.75, 0.2, 0.4, 0.75])
    assert (counts, len(server.seen)) == ({"model_judge/failures": 0}, 4)
    path, authorization, body = server.seen[0]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("judge-7b", 0, 9)
    assert "<question>How many {{ jars }}?</question>\n<reference>42</reference>" in body["messages"][0]["content"]


def test_a_prompt_of_ones_own_with_images_and_no_key(server):
    judge = ModelJudge(server.url, "m", "{{ columns.rubric }} <response>{{ response }}</response>", show_media=True)
    assert judge([Completion("1", record(rubric="Be kind."), thumbnails=[b"jpeg"])]) == [1]
    ((_, authorization, body),) = server.seen
    image, text = body["messages"][0]["content"]
    assert b64decode(image["image_url"]["url"].removeprefix("data:image/jpeg;base64,")) == b"jpeg"
    assert (text["text"], authorization) == ("Be kind. <response>1</response>", None)
    with pytest.raises(RewardError, match=r"record '\?': the prompt .* failed with UndefinedError"):
        judge([Completion("1", record())])


def test_transient_errors_are_retried(server):
    texts = [f"{error}|1" for error in ("http429", "http503", "hang", "dribble", "flood", "drop", "html")]
    rollouts, counts = run(ModelJudge(server.url, "m", timeout=0.5), rollouts_of(texts))
    assert (rollouts.reward.tolist(), counts) == ([1] * 7, {"model_judge/failures": 0})
    assert len(server.seen) == 14


def test_persistent_errors_are_counted_and_score_nothing(server):
    texts = ["1", "http500", "hang", "http400", "I cannot tell", "Score: 7"]
    with pytest.warns(UserWarning, match=r"no verdict on the completion 'http500'.*Refused Bearer \[key\]") as warned:
        rollouts, counts = run(
            ModelJudge(server.url, "m", api_key_env="JUDGE_KEY", timeout=0.3, retries=1), rollouts_of(texts)
        )
    assert rollouts.reward.tolist() == pytest.approx([1] + [math.nan] * 5, nan_ok=True)
    assert (counts, len(warned), len(server.seen)) == ({"model_judge/failures": 5}, 1, 8)


@pytest.mark.filterwarnings("ignore:.*no verdict")
def test_a_failure_is_not_taken_for_a_wrong_answer_beside_other_rewards(server):
    rewards = RewardSet([ModelJudge(server.url, "m"), lambda completion: 0.25])
    rewards(rollouts := rollouts_of(["1", "0", "http400"]))
    assert rollouts.reward.tolist() == pytest.approx([1.25, 0.25, math.nan], nan_ok=True)
    assert rollouts.accuracy.tolist() == pytest.approx([1, 0, math.nan], nan_ok=True)
    assert [flags.tolist() for flags in rewards.passed(rollouts)] == [[True, True, False], [True, False, False]]


def test_every_form_of_retry_after_is_honoured(server):
    # Each wait is longer than the client's own first backoff, which is at most 0.5 s.
    waits = {"Retry-After=1": 1, "Retry-After=0.8": 0.8, "retry-after-ms=700": 0.7}
    judge = ModelJudge(server.url, "m")
    date = math.ceil(time.time() + 0.8)
    dated = f"Retry-After={formatdate(date, usegmt=True)}"
    assert judge([Completion(f"{header}|1", record()) for header in [*waits, dated]]) == [1] * 4
    for header, wait in waits.items():
        first, second = server.times[header]
        assert second - first > wait - 0.01
    assert server.times[dated][1] > date - 0.01


def test_a_wait_of_over_two_minutes_is_a_failure_and_not_an_early_retry(server):
    with pytest.warns(UserWarning, match="HTTP 429 Slow down"):
        scores = ModelJudge(server.url, "m")([Completion(text, record()) for text in ("1", "Retry-After=121|1")])
    assert (scores, len(server.seen)) == ([1, None], 2)


@pytest.mark.parametrize("field", ["code", "type"])
def test_a_spent_quota_stops_the_run_at_once(server, field):
    judge = ModelJudge(server.url, "m", timeout=30, concurrency=2)
    assert judge([Completion("1", record())]) == [1]
    start = time.monotonic()
    with pytest.raises(RewardError, match=r"quota is spent\. Add credit"):
        judge([Completion(text, record()) for text in ("hang", f"quota-{field}|1", "0", "0.5")])
    assert time.monotonic() - start < 20
    assert len(server.times[f"quota-{field}"]) == 1
    assert not {"0", "0.5"} & set(server.times)


@pytest.mark.parametrize(("api_key_env", "sent"), [(None, None), ("JUDGE_KEY", f"Bearer {KEY}")])
def test_the_clients_own_variables_reach_no_endpoint(server, monkeypatch, api_key_env, sent):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\napi-key: private")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/other")
    judge = ModelJudge(f"{server.url}/chat/completions", "m", api_key_env=api_key_env)
    assert judge([Completion("1", record())]) == [1]
    assert server.seen[0][:2] == ("/v1/chat/completions", sent)
    assert "private" not in str(server.headers[0])
    assert KEY.encode() not in pickle.dumps(judge)


def test_an_async_reward_can_call_the_judge(server):
    judge = ModelJudge(server.url, "m")

    async def halved(completion):
        await asyncio.sleep(0)
        return judge([completion])[0] / 2

    assert run(halved, rollouts_of(["1"]))[0].reward.tolist() == [0.5]


def test_only_a_judge_needs_openai_and_no_reward_imports_torch(server):
    script = (
        "import sys, mmrl.rewards\nassert not {'openai', 'torch'} & set(sys.modules)\n"
        f"sys.modules['openai'] = sys.modules['httpx2'] = None\nmmrl.rewards.ModelJudge({server.url!r}, 'm')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("pip install openai\n")


@pytest.mark.parametrize("status", [401, 404, 302, 400])
def test_a_wrong_set_up_stops_the_run_without_showing_the_key(server, status):
    with pytest.raises(RewardError, match=rf"HTTP {status} Refused Bearer \[key\]"):
        run(ModelJudge(server.url, "m", api_key_env="JUDGE_KEY"), rollouts_of([f"http{status}"]))
    assert len(server.seen) == 1


def test_a_server_that_is_not_listening_stops_the_run(server):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RewardError, match="gave no verdict on its first completions"):
            run(ModelJudge(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "m", retries=0), rollouts_of(["1"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "judge/v1"}, "must start with http"),
        ({"url": f"http://me:{KEY}@judge.invalid/v1"}, "cannot hold a password"),
        ({"url": f"http://judge.invalid/v1?key={KEY}"}, "cannot hold a password or a query"),
        ({"url": "http://127.0.0.1:port/v1"}, "must be a number"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"retries": -1}, "retries must be 0 or more"),
        ({"api_key_env": KEY}, "never the key itself"),
        ({"prompt": "{{ respons }}"}, "uses respons"),
        ({"prompt": "{response}"}, "never shows it the completion"),
        ({"prompt": "{{ response"}, "not valid Jinja"),
    ],
)
def test_wrong_options_are_rejected(server, options, message):
    with pytest.raises(ConfigError, match=message) as error:
        ModelJudge(**{"url": server.url, "model": "m", **options})
    assert KEY not in str(error.value)


def test_a_run_sends_the_key_and_writes_it_nowhere(server, project, mmrl):
    prompt = "<response>{{ response | length % 2 }}</response>"
    options = {"url": server.url, "model": "m", "prompt": prompt, "api_key_env": "JUDGE_KEY"}
    rewards = json.dumps([{"class_path": "ModelJudge", "init_args": options}])
    short = ["--trainer.max_steps", 1, "--trainer.limit_val_batches", 0]
    status, printed = mmrl("fit", "--config", "run.yaml", "--model.rewards", rewards, *short)
    assert status == 0, printed
    assert {authorization for _, authorization, _ in server.seen} == {f"Bearer {KEY}"}
    written = b"".join(path.read_bytes() for path in (project / "runs").rglob("*") if path.is_file())
    assert b"JUDGE_KEY" in written
    assert KEY.encode() not in written + printed.encode()
