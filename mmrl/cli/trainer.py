"""``fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import logging
import os
import warnings
from argparse import ArgumentError
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from mmrl.cli.messages import one_line
from mmrl.cli.recipes import with_recipe_paths
from mmrl.scaling.checkpoints import read_index
from mmrl.scaling.slurm import checkpoint_before_requeue
from mmrl.scaling.strategy import FSDP
from mmrl.utils.errors import ConfigError, MMRLError, brief, require
from mmrl.utils.formats import FORMAT_VERSION, check_format

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
# An abbreviation that works today would stop working when a later release adds an option that starts alike.
_PARSER = {"exit_on_error": False, "allow_abbrev": False}
# Given as options, since a parser's base class fills in its own defaults, and those would outlast `--model PEPO`.
_DEFAULT_CLASSES = ["--model", "mmrl.GRPO", "--data", "mmrl.datamodules.ImageDataModule"]
# `:keep` has a change of class keep the options that were given before it.
_SPELLINGS = {"--model": "--model:keep", "--data": "--data:keep", "--help-all": "--help"}
# Lightning's options that a loop with its own micro-batches cannot honour: the value that is off, and what to use.
_REPLACED = {
    "gradient_clip_val": (None, "--model.max_grad_norm"),
    "accumulate_grad_batches": (1, "a larger --data.batch_size; --model.micro_batch_tokens bounds the memory"),
}


def run(words: list[str]) -> None:
    """Parse a command line and carry it out."""
    _quieten()
    try:
        TrainerCLI(words[0], words[1:])
    except ArgumentError as error:
        raise ConfigError(one_line(str(error))) from error
    except MisconfigurationException as error:
        raise ConfigError(f"{error} Check the --trainer options.") from error
    except torch.OutOfMemoryError as error:
        raise MMRLError(
            f"The device is out of memory ({brief(error)}). For the update, set --model.gradient_checkpointing true or "
            "lower --model.micro_batch_tokens. For sampling, lower the sampler's max_answers. For the weights, use "
            "--model.lora.rank 16 or --trainer.strategy fsdp."
        ) from error


class TrainerCLI(LightningCLI):
    """LightningCLI with recipes and a run folder.

    Args:
        command: What to do, or None to build the model, the data and the trainer and do nothing.
        options: The rest of the command line.
    """

    def __init__(self, command: str | None, options: list[str]) -> None:
        for package in ("mmrl.modules", "mmrl.callbacks", "mmrl.datamodules"):
            import_module(package)  # a class can be given by its short name once it has been imported
        self._command = command
        words = [_SPELLINGS.get(word, word) for word in with_recipe_paths(options)]
        super().__init__(
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={**_PARSER, "prog": "mmrl", **{name: dict(_PARSER) for name in self.subcommands()}},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=[*filter(None, [command]), *_DEFAULT_CLASSES, *words],
            run=command is not None,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was given, since each one's parser is slow to build."""
        return {name: skipped for name, skipped in super().subcommands().items() if name == self._command}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--format_version", type=int, default=FORMAT_VERSION, help="The format of a saved config.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's model options override the command line's. Here the config alone rules."""

    def before_instantiate_classes(self) -> None:
        check_format(self._get(self.config, "format_version"), "The config")
        trainer = self._get(self.config, "trainer")
        for name, (off, instead) in _REPLACED.items():
            require(trainer[name] == off, f"--trainer.{name} has no effect in mmrl. Use {instead}.")
        config = self.config[self.subcommand] if self.subcommand else self.config
        if self.subcommand == "fit" and (own := checkpoint_before_requeue(trainer.default_root_dir or os.getcwd())):
            config.ckpt_path = own
        checkpoint = str(config.get("ckpt_path") or "")
        if checkpoint and "://" not in checkpoint:
            read_index(Path(checkpoint), config.get("weights_only"))  # now, and not after the model has loaded

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps whatever a constructor raises
            raise ConfigError(one_line(str(error))) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self._get(self.config_init, "trainer")
        if given.max_epochs is None and given.max_steps == -1 and given.max_time is None:
            kwargs["max_epochs"] = 1
        if given.logger is False:
            self.save_config_callback = None
        else:
            # First, so that its folder is the run folder, whatever other loggers there are.
            kwargs["logger"] = [CSVLogger(given.default_root_dir or os.getcwd(), name=""), *_listed(given.logger)]
        kwargs["callbacks"] = import_module("mmrl.callbacks.defaults").with_defaults(_listed(given.callbacks), given)
        if isinstance(given.strategy, str) and given.strategy.lower() == "fsdp":
            kwargs["strategy"] = FSDP()  # Lightning has given that name to the first FSDP
        try:
            return super().instantiate_trainer(**kwargs)
        except ValueError as error:
            raise MisconfigurationException(error) from error

    def predict(self, **kwargs: Any) -> None:
        # They go to a file, so they need not also pile up in memory.
        self.trainer.predict(**{**kwargs, "return_predictions": False})


def _listed(value: Any) -> list[Any]:
    return [] if value is None or value is True else list(value) if isinstance(value, list | tuple) else [value]


def _quieten() -> None:
    """Hide the libraries' notices that ask nothing of the user."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    for message in (
        "LightningCLI's args parameter",
        ".*does not have many workers",
        ".*LeafSpec",
        ".*sync_dist=True",  # metrics are summed over the ranks before they are logged
        "Total length of `list`",
    ):
        warnings.filterwarnings("ignore", message)
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed"):
        logging.getLogger(name).addFilter(lambda record: "Tip:" not in record.getMessage())
    # SmolVLM's video processor remarks on every setting that is meant for its image processor.
    transformers.logging.get_logger("transformers.video_processing_utils").setLevel(logging.ERROR)
