import json

import pytest

from mmrl.cli import main
from tests.datamodules.clips import write_clip
from tests.helpers import picture, write_jsonl


@pytest.fixture
def bad_file(project):
    """A file whose lines 2, 4, 5, 6 and 8 are bad, each in its own way."""
    write_clip(project / "a.mp4")
    picture(0, 100, 30).save(project / "wide.png")
    (project / "cut.png").write_bytes((project / "0.png").read_bytes()[:200])
    (project / "empty.mp4").touch()
    media = [{"image": "0.png"}, {"id": "x", "image": "absent.png"}, {"video": "a.mp4", "image": "wide.png"}]
    media += [{"image": "cut.png"}, {"video": "empty.mp4"}, {"problem": "<image>"}, {"answer": None}]
    path = write_jsonl(project / "bad.jsonl", [{"problem": "?", "answer": "1", **each} for each in media])
    path.write_text(path.read_text() + '{"problem": \n')
    return path.name


@pytest.fixture
def check_json(capsys):
    def run(*words):
        status = 0
        try:
            main(["check", "--json", *words])
        except SystemExit as stop:
            status = stop.code
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_every_bad_record_is_listed_in_order(bad_file, check_json, workers):
    status, found = check_json(bad_file, "--workers", workers)
    assert (status, found["records"]) == (1, 8)
    lines = ["2 (id 'x')", "4", "5", "6", "8"]
    assert [problem["record"] for problem in found["problems"]] == [f"bad.jsonl:{line}" for line in lines]
    causes = ["does not exist", "cut.png' cannot be read", "is empty", "1 <image> mark", "this line cannot be read"]
    assert all(cause in problem["message"] for cause, problem in zip(causes, found["problems"], strict=True))


def test_the_summary(bad_file, mmrl):
    status, printed = mmrl("check", bad_file)
    assert status == 1
    assert "bad.jsonl:5: the video " in printed
    for line in [
        "bad.jsonl: 8 records, 5 bad",
        "media images: 1, images and videos: 1, text only: 1",
        "image size from 100 x 30 to 64 x 64",
        "frame size 96 x 64 frames sampled 8 seconds 2.9 no answer 1 record",
    ]:
        assert line in " ".join(printed.split())


def test_a_good_file_passes_with_its_own_root_and_columns(project, check_json):
    (project / "elsewhere").mkdir()
    write_jsonl(project / "elsewhere/d.jsonl", [{"query": "?", "image": "0.png"}])
    words = ["elsewhere/d.jsonl", "--columns", "{prompt: query}"]
    assert check_json(*words)[0] == 1
    assert check_json(*words, "--media_root", ".") == (0, {"records": 1, "problems": []})


def test_a_file_that_cannot_be_opened_is_a_problem_too(project, check_json):
    status, found = check_json("absent.jsonl")
    assert (status, found["records"], found["problems"][0]["record"]) == (1, 0, "absent.jsonl")


def test_with_a_config_prompts_are_measured_and_rewards_tried_without_any_weights(project, tiny, mmrl):
    (project / "bare").mkdir()
    for file in type(project)(tiny()).iterdir():
        if file.suffix != ".safetensors":
            (project / "bare" / file.name).write_bytes(file.read_bytes())
    (project / "tried.py").write_text("def picky(id, **kwargs):\n    return [float(name != 'none') for name in id]\n")
    words = ["check", "--config", "run.yaml", "--model.model_name", "bare", "--trainer.devices", "8"]
    status, printed = mmrl(*words, "--model.rewards", "[ExactAnswer,Format,tried.py:picky]")
    assert status == 0, printed
    assert "exact_answer gives 4 reference answer(s) a mean of 1\n" in printed
    assert "format gives 4 reference answer(s) a mean of 1\n" in printed
    assert "a mean of 0.75; 1 score under 1, such as data.jsonl:2 (id 'none')" in printed
    assert "All 4 records are usable" in printed
    longest = int(printed.partition("prompt tokens")[2].split()[3].rstrip(","))
    status, printed = mmrl(*words, "--model.max_prompt_tokens", longest - 1)
    assert status == 1
    assert f"data.jsonl:3 (id 'two'): the prompt has {longest} tokens" in printed
    assert f"1 over the limit of {longest - 1}" in printed
    assert not (project / "runs").exists()


def test_a_reward_that_raises_is_a_problem_and_a_mixture_is_checked_once(project, check_json):
    train = "[{path: data.jsonl, weight: 1}, {path: data.jsonl, weight: 3}]"
    words = ["--config", "run.yaml", "--data.train", train, "--data.val", "null"]
    status, found = check_json(*words, "--model.rewards", "[my_rewards.py:broken]")
    assert (status, found["records"], len(found["problems"])) == (1, 8, 2)
    assert "ZeroDivisionError" in found["problems"][0]["message"]
