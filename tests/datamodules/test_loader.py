import subprocess
import sys

from tests.mmrl.scaling import launch

PEEK = """
from types import SimpleNamespace
from mmrl.datamodules.loader import PromptLoader

class Numbers(list):
    collate = list

trainer = SimpleNamespace(world_size=1, global_rank=0)
loader = PromptLoader(Numbers(range(8)), trainer, 2, training=False, shuffle=False, num_workers=1)
print(next(iter(loader)), flush=True)
"""


def test_a_script_that_never_closes_its_loader_ends(tmp_path):
    (tmp_path / "peek.py").write_text(PEEK)
    done = subprocess.run(
        [sys.executable, tmp_path / "peek.py"], capture_output=True, text=True, timeout=launch.PATIENCE
    )
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "[0, 1]\n", False), done.stderr
