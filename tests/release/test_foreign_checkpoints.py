"""A checkpoint from someone else runs no code. Each one here would, at worst, touch a file in the test's folder."""

import io
import pickle
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from mmrl import GRPO, SFT
from mmrl.scaling.checkpoints import CheckpointFiles, read_checkpoint
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, make_module

SHARDED = Path("sharded/last.ckpt")
ONE_RANK = ["--config", "sharded/config.yaml", "--trainer.strategy", "auto", "--trainer.devices", "1"]


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


@pytest.fixture(autouse=True)
def _nothing_is_touched(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as many clusters set it, for older libraries
    yield
    assert not (tmp_path / "stored/touched").exists()


def edit(path, change):
    content = torch.load(path, weights_only=True)
    change(content)
    torch.save(content, path)


def edit_metadata(change):
    (path,) = SHARDED.glob("*/.metadata")
    metadata = pickle.loads(path.read_bytes())
    change(metadata, path.parent)
    path.write_bytes(pickle.dumps(metadata))


def in_the_index():
    edit(SHARDED / "meta.pt", lambda content: content.update(extra=Touch()))


def in_a_file():
    shutil.rmtree(SHARDED)
    edit(shutil.copy("plain/last.ckpt", SHARDED), lambda content: content.update(extra=Touch()))


def in_the_metadata():
    edit_metadata(lambda metadata, _: setattr(metadata, "planner_data", Touch()))


def in_a_shard(as_bytes=False):
    def change(metadata, folder):
        torch.save(Touch(), content := io.BytesIO())
        size = (folder / "extra.distcp").write_bytes(content.getvalue())
        index, place = next(iter(metadata.storage_data.items()))
        if as_bytes:
            metadata.state_dict_metadata[index.fqn], index = BytesStorageMetadata(), type(index)(index.fqn)
        metadata.storage_data[index] = replace(place, relative_path="extra.distcp", offset=0, length=size)

    edit_metadata(change)


def outside_the_folder():
    edit(SHARDED / "meta.pt", lambda content: content.update(shards="../../model"))


def with_half_a_tensor():
    edit_metadata(lambda metadata, _: next(iter(metadata.state_dict_metadata.values())).chunks.pop(0))


def with_cut_metadata():
    (path,) = SHARDED.glob("*/.metadata")
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (in_a_file, "objects other than tensors"),
        (in_the_index, "objects other than tensors"),
        (in_the_metadata, r"\.metadata would call pathlib"),
        (in_a_shard, "a shard holds more than a tensor"),
        (partial(in_a_shard, as_bytes=True), "is not a tensor"),
        (outside_the_folder, "outside the folder"),
        (with_half_a_tensor, "is missing"),
        (with_cut_metadata, "truncated"),
    ],
)
def test_no_part_of_a_checkpoint_may_hold_more_than_data(spoil, message):
    spoil()
    with pytest.raises(ConfigError, match=message):
        read_checkpoint(SHARDED)


@pytest.mark.parametrize(
    "command",
    [
        ["fit", *ONE_RANK, "--ckpt_path", SHARDED],
        ["validate", *ONE_RANK, "--ckpt_path", SHARDED],
        ["export", SHARDED, "out"],
        ["export", SHARDED, "out", "--adapter"],
        ["fit", *ONE_RANK, "--model.model_name", SHARDED],
        ["explain", "--model", SHARDED, "--image", "picture.png", "--prompt", "?", "--out", "out.html"],
    ],
    ids=lambda command: command[0],
)
def test_each_command_refuses_it_in_one_message(command, mmrl):
    in_the_metadata()
    status, printed = mmrl(*command)
    assert (status, "so it was not run" in printed) == (1, True), printed


@pytest.mark.parametrize("spoil", [in_a_file, in_the_metadata])
def test_python_refuses_it_too(spoil):
    spoil()
    for use in (
        lambda: GRPO.load_from_checkpoint(SHARDED),
        lambda: SFT.load_from_checkpoint(SHARDED),
        lambda: fit(make_module(GRPO, "model"), ckpt_path=SHARDED),
    ):
        with pytest.raises(ConfigError, match=r"objects other than tensors|so it was not run"):
            use()


def test_an_open_file_is_not_trusted_either():
    in_a_file()
    with SHARDED.open("rb") as file, pytest.raises(pickle.UnpicklingError):
        GRPO.load_from_checkpoint(file)


def test_a_checkpoint_that_comes_over_http_is_not_trusted_either(monkeypatch, tmp_path):
    in_a_file()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(pickle.UnpicklingError):
            CheckpointFiles().load_checkpoint(f"http://127.0.0.1:{server.server_port}/{SHARDED}")
        server.shutdown()


def test_weights_only_false_is_the_way_to_trust_one():
    in_a_file()
    read_checkpoint(SHARDED, weights_only=False)
    Path("touched").unlink()
