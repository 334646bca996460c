import io
import subprocess
import sys

import pytest

from mmrl.cli import main
from tests.helpers import write_jsonl


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to check"),
        (["a.jsonl", "b.jsonl"], "Put a glob in quotes"),
        (["a.jsonl", "--media-root", "x"], "Did you mean --media_root"),
        (["a.jsonl", "--try_rewards", "5"], "needs the rewards of a run"),
        (["a.jsonl", "--data.num_frames", "0"], "num_frames must be a whole number"),
        (["a.jsonl", "--data.num_frame", "1"], "Did you mean data.num_frames"),
        (["video.jsonl", "--config", "run.yaml"], "Use --data VideoDataModule"),
    ],
)
def test_a_wrong_command_gets_one_line(project, mmrl, words, message):
    (project / "a.mp4").touch()
    write_jsonl(project / "video.jsonl", [{"problem": "?", "video": "a.mp4"}])
    status, printed = mmrl("check", *words)
    assert status == 1
    assert message in printed.partition("mmrl: error:")[2]


def test_a_records_text_cannot_steer_the_terminal(project, mmrl):
    write_jsonl(project / "d.jsonl", [{"\x1b[2J": 1}])
    assert "it has \\x1b[2J" in mmrl("check", "d.jsonl")[1]


def test_output_whose_encoding_lacks_a_records_characters(project, monkeypatch):
    write_jsonl(project / "d.jsonl", [{"problem": "?", "image": "\u56fe.png"}])
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit):
        main(["check", "d.jsonl"])
    assert rb"the image '\u56fe.png' does not exist" in out.buffer.getvalue()


def test_help_does_not_import_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import mmrl.cli as c; c.main()"
    printed = subprocess.run([sys.executable, "-c", code, "check", "--help"], capture_output=True, text=True).stdout
    assert "--media_root" in printed
    assert printed.endswith("False\n")
