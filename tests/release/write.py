"""Writes the files in ``stored``. Run it with the Python of a checkout of the release, from that checkout's root.

They stand for what users have on disk, so they are never written again to make a test pass.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

HERE = Path(__file__).absolute().parent
RUNS = {
    "plain": ["--model", "PEPO", "--model.kl_coef", "0.01"],
    "lora": ["--model.lora.rank", "2", "--model.lora.alpha", "6", "--model.sampler", "NativeSampler"],
    "sharded": ["--trainer.strategy", "fsdp", "--trainer.devices", "2", "--data.batch_size", "1"],
}
_EVERY_RUN = """--model.model_name model --model.rewards [odd.py:odd] --model.group_size 4 --model.max_new_tokens 4
--model.learning_rate 0.01 --data.train data.jsonl --data.batch_size 2 --data.num_workers 0
--trainer.max_steps 2 --trainer.accelerator cpu"""


def write_model():
    sys.path.append(str(HERE.parent))
    from tiny.qwen import qwen2_5_vl

    processor, config = qwen2_5_vl()
    text, vision = config.text_config, config.vision_config
    text.hidden_size = vision.out_hidden_size = 12
    text.num_attention_heads = text.num_key_value_heads = text.num_hidden_layers = vision.depth = vision.num_heads = 1
    text.intermediate_size = vision.hidden_size = vision.intermediate_size = 4
    text.layer_types, vision.fullatt_block_indexes = text.layer_types[:1], [0]
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    processor.save_pretrained("model")


def write_data():
    from tests.helpers import picture, write_jsonl

    picture(0, 8, 8).save("picture.png")
    records = [{"problem": f"Is it {number}?", "images": ["picture.png"], "answer": "1"} for number in range(6)]
    write_jsonl(Path("data.jsonl"), records)
    Path("odd.py").write_text("def odd(completion_ids):\n    return [sum(ids) % 2 for ids in completion_ids]\n")


def write_run(name):
    command = [sys.executable, "-m", "mmrl", "fit", *_EVERY_RUN.split(), *RUNS[name]]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"})
    Path(name).mkdir()
    for kept in ("config.yaml", "checkpoints/last.ckpt"):
        shutil.move(f"runs/version_0/{kept}", name)
    shutil.rmtree("runs")


def write_scored_run():
    """A run folder's logs. The first reward does not judge the answer."""
    scored = ["--data.val", "data.jsonl", "--model.rewards", "[Overlong,odd.py:odd]"]
    subprocess.run([sys.executable, "-m", "mmrl", "fit", *_EVERY_RUN.split(), *scored], check=True)
    shutil.copytree("runs/version_0", "scored", ignore=shutil.ignore_patterns("checkpoints", "*.html"))
    shutil.rmtree("runs")


if __name__ == "__main__":
    sys.path.append(os.getcwd())
    (HERE / "stored").mkdir()
    os.chdir(HERE / "stored")
    write_model()
    write_data()
    for run in RUNS:
        write_run(run)
    write_scored_run()
