"""``fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import os
import signal
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from mmrl.cli.config_files import ConfigParser, check_part_files
from mmrl.cli.failures import explained
from mmrl.cli.messages import one_line
from mmrl.cli.notices import quieten
from mmrl.cli.recipes import with_recipe_paths
from mmrl.cli.resuming import find_last
from mmrl.scaling.checkpoints import read_index
from mmrl.scaling.slurm import checkpoint_before_requeue
from mmrl.scaling.strategy import FSDP
from mmrl.training.checks import check_trainer_options
from mmrl.utils.errors import ConfigError, require
from mmrl.utils.formats import FORMAT_VERSION, check_format
from mmrl.utils.lifetime import end_with_parent

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "log_every_n_steps": 1,
    "enable_model_summary": False,
}
# An abbreviation that works today would stop working when a later release adds an option that starts alike.
_PARSER = {"exit_on_error": False, "allow_abbrev": False}
# Given as options, since a parser's base class fills in its own defaults, and those would outlast `--model PEPO`.
_DEFAULT_CLASSES = ["--model", "mmrl.GRPO", "--data", "mmrl.datamodules.ImageDataModule"]
# `:keep` has a change of class keep the options that were given before it.
_SPELLINGS = {"--model": "--model:keep", "--data": "--data:keep", "--help-all": "--help"}
# Holds the process id of the command, for the ranks that Lightning starts as its children.
_LAUNCHER = "MMRL_LAUNCHER_PID"
_TRAINER_HYPERPARAMETERS = ("max_steps", "max_epochs", "precision", "strategy", "devices", "num_nodes")


def run(words: list[str]) -> None:
    """Parse a command line and carry it out."""
    quieten()
    try:
        with _ranks_end_with_the_command():
            TrainerCLI(words[0], words[1:])
    except ArgumentError as error:
        raise ConfigError(one_line(str(error))) from error
    except MisconfigurationException as error:
        raise ConfigError(f"{error} Check the --trainer options.") from error
    except SIGTERMException as stop:  # Lightning's own would give status 0
        raise SystemExit(128 + signal.SIGTERM if stop.code is None else stop.code) from None
    except Exception as error:
        if clearer := explained(error):
            raise clearer from error
        raise


@contextmanager
def _ranks_end_with_the_command() -> Iterator[None]:
    """After SIGKILL they would hold their GPUs until a collective timed out. torchrun and SLURM end their own."""
    if _LAUNCHER in os.environ and int(os.environ.get("LOCAL_RANK", "0")) and "TORCHELASTIC_RUN_ID" not in os.environ:
        end_with_parent(int(os.environ[_LAUNCHER]), grace_seconds=3)
    os.environ[_LAUNCHER] = str(os.getpid())
    try:
        yield
    finally:
        os.environ.pop(_LAUNCHER, None)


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
        check_part_files(words)
        self._checkpoint: str | None = None
        self._resumed_folder: str | None = None
        super().__init__(
            save_config_callback=None,
            parser_class=ConfigParser,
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
        parser.add_argument("--run_name", type=str | None, help="Puts the run folder in default_root_dir/RUN_NAME.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's model options override the command line's. Here the config alone rules."""
        config = self.config[self._command] if self._command else self.config
        name, root = config.run_name or "", config.trainer.default_root_dir or os.getcwd()
        require(
            not Path(name).is_absolute() and ".." not in Path(name).parts,
            f"--run_name {name!r} leads out of {root}. Give a plain name, and the place as --trainer.default_root_dir.",
        )
        if self._command is None:
            return
        self._checkpoint = str(config.ckpt_path) if config.ckpt_path else None
        if self._checkpoint == "last":
            self._find_last(config, Path(root, name))
        elif self._command == "fit":
            self._checkpoint = checkpoint_before_requeue(root) or self._checkpoint

    def _find_last(self, config: Any, root: Path) -> None:
        require(
            config.trainer.logger is not False,
            "--ckpt_path last looks in run folders, and --trainer.logger false makes none. Give the checkpoint's path.",
        )
        found = find_last(root, yaml.safe_load(self._dump()), config.get("weights_only"))
        self._checkpoint = str(found.checkpoint) if found.checkpoint else None
        if found.checkpoint is None:
            require(self._command == "fit", f"{found.note} Give --ckpt_path the checkpoint's path.")
            rank_zero_info(f"{found.note} Training starts from step 0.")
        else:
            config.seed_everything = found.seed
            self._resumed_folder = found.checkpoint.parents[1].name if self._command == "fit" else None

    def _dump(self) -> str:
        return self._parser(self._command).dump(self.config.get(str(self._command), self.config), skip_unset=False)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        return {**super()._prepare_subcommand_kwargs(subcommand), "ckpt_path": self._checkpoint}

    def before_instantiate_classes(self) -> None:
        check_format(self._get(self.config, "format_version"), "The config")
        trainer = self._get(self.config, "trainer")
        check_trainer_options(trainer.gradient_clip_val, trainer.accumulate_grad_batches)
        if self._checkpoint and "://" not in self._checkpoint:  # now, and not after the model has loaded
            read_index(Path(self._checkpoint), self._get(self.config, "weights_only"))

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps whatever a constructor raises
            raise ConfigError(one_line(str(error))) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self._get(self.config_init, "trainer")
        if given.max_epochs is None and given.max_steps == -1 and given.max_time is None:
            kwargs["max_epochs"] = 1
        kwargs["callbacks"] = import_module("mmrl.callbacks.defaults").with_defaults(_listed(given.callbacks), given)
        if given.logger is not False:
            logger = import_module("mmrl.callbacks.run.metrics_file").RunLogger(
                given.default_root_dir or os.getcwd(), self._get(self.config, "run_name") or "", self._resumed_folder
            )
            # First, so that its folder is the run folder, whatever other loggers there are.
            kwargs["logger"] = [logger, *_listed(given.logger)]
            if self._command and not given.fast_dev_run:
                kwargs["callbacks"].insert(0, self._run_folder(logger, given.enable_autolog_hparams))
                kwargs["enable_autolog_hparams"] = False  # TensorBoard shows only the first set that it is given
        if isinstance(given.strategy, str) and given.strategy.lower() == "fsdp":
            kwargs["strategy"] = FSDP()  # Lightning has given that name to the first FSDP
        try:
            return super().instantiate_trainer(**kwargs)
        except ValueError as error:
            raise MisconfigurationException(error) from error

    def _run_folder(self, logger: Any, logs_hyperparameters: bool) -> Any:
        text = self._dump()
        config = yaml.safe_load(text)
        hyperparameters = {
            "method": type(self.model).__name__,
            **{name: config[name] for name in ("seed_everything", "run_name")},
            "data": (config["data"] or {}).get("init_args", {}),
            "trainer": {name: config["trainer"][name] for name in _TRAINER_HYPERPARAMETERS},
        }
        return import_module("mmrl.callbacks.run.folder").RunFolder(
            logger, text, hyperparameters if logs_hyperparameters else None, self._resumed_folder is not None
        )

    def predict(self, **kwargs: Any) -> None:
        # They go to a file, so they need not also pile up in memory.
        self.trainer.predict(**{**kwargs, "return_predictions": False})


_quieten = quieten


def _listed(value: Any) -> list[Any]:
    return [] if value is None or value is True else list(value) if isinstance(value, list | tuple) else [value]
