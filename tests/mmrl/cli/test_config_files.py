from pathlib import Path

import pytest

from mmrl.cli.trainer import TrainerCLI

REPEATED = """\
model:
  class_path: GRPO
  init_args:
    learning_rate: 1.0e-5
    learning_rate: 1.0e-3
"""


def parsed(*words):
    return TrainerCLI(None, ["--config", "run.yaml", *words])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
def test_a_config_is_read_however_it_was_saved(project, encoding):
    Path("more.yaml").write_bytes("run_name: café\r\n".encode(encoding))
    assert parsed("--config", "more.yaml").config.run_name == "café"


def test_check_reads_a_config_in_utf_16_too(project, mmrl):
    Path("wide.yaml").write_text(Path("run.yaml").read_text(), "utf-16")
    status, printed = mmrl("check", "--config", "wide.yaml")
    assert status == 0, printed


@pytest.mark.parametrize(
    ("flag", "data", "message"),
    [
        ("--config", "\nrun_name: café".encode("latin-1"), "more.yaml:2: this line is not in UTF-8"),
        ("--config", b"model:\n\tgroup_size: 2", "more.yaml:2: the YAML is broken"),
        ("--model", "class_path: GRPO".encode("utf-16"), "more.yaml is in UTF-16. Save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(project, mmrl, flag, data, message):
    Path("more.yaml").write_bytes(data)
    status, printed = mmrl("fit", "--config", "run.yaml", flag, "more.yaml")
    assert (status, message in printed) == (1, True), printed


def test_a_repeated_key_is_named_once_with_its_lines(project):
    Path("more.yaml").write_text(REPEATED)
    with pytest.warns(UserWarning, match="also given") as shown:
        assert parsed("--config", "more.yaml").model.learning_rate == 1e-3
    [message] = [str(each.message) for each in shown if "also given" in str(each.message)]
    assert "more.yaml:5: the key model.init_args.learning_rate is also given on line 4" in message
