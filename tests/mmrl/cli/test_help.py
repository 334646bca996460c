import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize("words", [["--help"], ["fit", "--help"], ["--version"]])
def test_help_imports_no_heavy_library(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "mmrl", *words], capture_output=True, text=True)
    assert (done.returncode, "mmrl" in done.stdout) == (0, True)
    assert not re.search(r"\| +(torch|lightning|transformers|numpy)$", done.stderr, re.MULTILINE)


def test_every_option_and_command_in_the_quick_help_exists(mmrl):
    _, text = mmrl("fit", "--help")
    commands = re.findall(r"^  mmrl (.*)$", text, re.MULTILINE)
    results = [mmrl(*command.split()) for command in commands]
    assert [status for status, _ in results] == [0] * 4
    full = "".join(printed for _, printed in results)
    options = re.findall(r"^  (--\S+)", text, re.MULTILINE)
    assert len(options) > 10
    assert [option for option in options if option not in full] == []
