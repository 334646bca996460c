import io
import json
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from mmrl import DAPO, GRPO, SFT, LoRA
from mmrl.objectives import ClippedObjective
from mmrl.rewards import ExactAnswer
from mmrl.samplers import NativeSampler
from mmrl.utils.arguments import plain
from mmrl.utils.errors import ConfigError
from tests.helpers import fit
from tests.mmrl.text_runs import assert_same_model, new_module, text_data, train


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("marks.py").write_text(
        "open('imported', 'w').close()\ndef one(completions):\n    return [1] * len(completions)"
    )


def options():
    return {
        "rewards": [ExactAnswer(weight=2.0), "NumberAnswer"],
        "sampler": NativeSampler(top_k=7),
        "optimizer": partial(torch.optim.SGD, momentum=0.5),
        "val_temperature": 0.3,
        "lora": LoRA(2),
    }


@pytest.mark.parametrize("cls", [SFT, DAPO])
def test_options_reach_each_logger_and_come_back_from_a_checkpoint(cls, tiny):
    own = {"dynamic_sampling": False, "objective": ClippedObjective(0.1, 0.4)} if cls is DAPO else {}
    trained = new_module(cls, tiny("llama"), **options(), **own)
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    fit(trained, data=text_data(), logger=loggers, log_every_n_steps=1)
    for logger in loggers:
        logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
        assert (logged["learning_rate"], logged["max_grad_norm"], logged["lora"]["rank"]) == (0.02, 1, 2)
        assert logged["sampler"]["init_args"] == {"top_k": 7}
    trained.trainer.save_checkpoint("a.ckpt")
    opened = (GRPO if cls is DAPO else SFT).load_from_checkpoint("a.ckpt", warmup_steps=4)
    assert (type(opened), opened.hparams) == (cls, {**trained.hparams, "warmup_steps": 4})
    assert [(type(each).__name__, each.weight) for each in opened.rewards.rewards.values()] == [
        ("ExactAnswer", 2),
        ("NumberAnswer", 1),
    ]
    assert (opened.sampling, opened.val_sampling, opened.sampler.top_k) == (trained.sampling, trained.val_sampling, 7)
    assert vars(opened.loss.objective) == vars(trained.loss.objective)
    assert_same_model(opened, trained)
    fit(opened, data=text_data())
    (optimizer,) = opened.trainer.optimizers
    assert (type(optimizer), optimizer.defaults["momentum"], optimizer.defaults["lr"]) == (torch.optim.SGD, 0.5, 0.02)


def test_what_the_command_line_built_comes_back(project, mmrl):
    given = {
        "rewards": [{"class_path": "ExactAnswer", "init_args": {"weight": 2}}],
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}},
        "sampler": "native",
    }
    words = [word for name, value in given.items() for word in (f"--model.{name}", json.dumps(value).strip('"'))]
    assert mmrl("fit", "--config", "run.yaml", "--trainer.max_steps", 1, "--data.val", "null", *words)[0] == 0
    opened = GRPO.load_from_checkpoint("runs/version_0/checkpoints/last.ckpt")
    assert (opened.sampling.group_size, [each.weight for each in opened.rewards.rewards.values()]) == (3, [2])
    assert opened.make_optimizer(list(opened.parameters()), 0.1).defaults["momentum"] == 0.5


class Mine(GRPO):
    def __init__(self, model_name, strength, **kwargs):
        super().__init__(model_name, passes=2, **{"warmup_steps": 5} | kwargs)
        self.strength = strength


def test_a_subclass_gets_what_it_was_given_and_another_method_the_shared_options(tiny):
    train(Mine, tiny("llama"), "a.ckpt", strength=3, warmup_steps=0)
    opened = Mine.load_from_checkpoint("a.ckpt")
    assert (opened.strength, opened.passes, opened.warmup_steps) == (3, 2, 0)
    with pytest.warns(UserWarning, match="Mine wrote this checkpoint"):
        other = SFT.load_from_checkpoint("a.ckpt")
    assert (other.sampling.max_new_tokens, other.learning_rate) == (3, 2e-5)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a.ckpt"
    train(SFT, tiny("llama"), path)
    return path


def with_options(saved, **stored):
    checkpoint = torch.load(saved)
    checkpoint["hyper_parameters"] |= stored
    torch.save(checkpoint, "a.ckpt")
    return "a.ckpt"


def made(path, **arguments):
    return {"class_path": path, "init_args": arguments}


@pytest.mark.parametrize(
    "stored",
    [
        {"rewards": ["marks.py:one"]},
        {"rewards": ["marks:one"]},
        {"rewards": {"marks:one"}},
        {"rewards": [made("marks.Reward")]},
        {"rewards": [made("mmrl.rewards.function.FunctionReward", function="marks:one")]},
        {"rewards": [made("mmrl.rewards.span_judge.SpanJudge", judge="marks:one")]},
        {"optimizer": {"function_path": "marks.one", "init_args": {}}},
        {"sampler": made("logging.FileHandler", filename="imported")},
        {"sampler": made("mmrl.samplers.vllm.shared.VLLMSampler", engine_kwargs={"trust_remote_code": True})},
    ],
    ids=lambda stored: str(stored)[:90],
)
def test_an_option_that_names_code_is_left_out_and_then_nothing_runs(stored, saved):
    with pytest.warns(UserWarning, match=f"left options out: {next(iter(stored))}"):
        opened = SFT.load_from_checkpoint(with_options(saved, **stored))
    with pytest.raises(ConfigError, match="left options out"):
        fit(opened, data=text_data())
    assert not Path("imported").exists()


def test_so_is_a_judge_on_a_server(saved):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/v1"
        judge = made("mmrl.rewards.model_judge.ModelJudge", url=url, model="any")
        with pytest.warns(UserWarning, match=f"left options out: rewards .*{url}"):
            assert len(SFT.load_from_checkpoint(with_options(saved, rewards=[judge, "Format"])).rewards.rewards) == 1


@pytest.mark.filterwarnings("ignore:load_from_checkpoint left")
@pytest.mark.parametrize(
    ("trust", "typed", "allowed"), [(None, "y\n", True), (None, "\n", False), (True, "", True), (False, "y\n", False)]
)
def test_it_asks_at_a_terminal_unless_it_was_told(trust, typed, allowed, saved, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(typed))
    opened = SFT.load_from_checkpoint(with_options(saved, rewards=["marks.py:one"]), trust_checkpoint=trust)
    assert ("one" in opened.rewards.rewards) == allowed
    assert ("marks.py:one" in capsys.readouterr().out) == (trust is None)


def test_secrets_and_lambdas_are_not_stored():
    found = plain({"headers": {"Authorization": "Bearer abc"}, "api_key": "abc", "max_tokens": "5", "f": lambda: 0})
    assert "abc" not in str(found)
    assert (found["max_tokens"], found["f"]) == ("5", {"unsaved": "<lambda>"})
