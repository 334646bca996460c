"""Builds a model and its data from the options of ``fit``, on one device, for an audit."""

import os
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from mmrl.audit import Report, audit
from mmrl.cli.messages import one_line
from mmrl.cli.notices import quieten
from mmrl.cli.trainer import TrainerCLI
from mmrl.credit import TokenCredit
from mmrl.utils.errors import ConfigError, require


class AuditorCLI(TrainerCLI):
    """Of the trainer's options, only the accelerator, the first device, the precision and the run's length apply."""

    def __init__(self, options: list[str]) -> None:
        quieten()
        super().__init__(None, options)

    def add_arguments_to_parser(self, parser: Any) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--ckpt_path", type=str | None, help="A saved config has it. It must be null.")
        parser.add_argument("--weights_only", type=bool | None, help="A saved config has it.")

    def before_instantiate_classes(self) -> None:
        require(
            not self.config.ckpt_path,
            "An audit takes a checkpoint as its model. Give it as --model.model_name, with --ckpt_path null.",
        )
        self.config.trainer.update(None, "callbacks").update(False, "logger").update("auto", "strategy")
        super().before_instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        options = {name: given[name] for name in ("accelerator", "precision", "max_steps")}
        options |= {"devices": given.devices[:1] if isinstance(given.devices, list) else 1}
        try:
            return Trainer(**options, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        except (MisconfigurationException, ValueError) as error:
            raise ConfigError(f"{error} Check the --trainer options.") from error

    def default_folder(self) -> Path:
        return Path(self.config.trainer.default_root_dir or os.getcwd(), self.config.run_name or "", "audit")

    def audit(self, credit: list[str] | None, **options: Any) -> Report:
        rules = [_rule(each) for each in credit] if credit else None
        seed = int(self.config.seed_everything)
        return audit(self.model, self.datamodule, rules, seed=seed, trainer=self.trainer, **options)


def _rule(text: str) -> TokenCredit:
    """A class's name or path, or ``{class_path: ..., init_args: ...}``."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--credit", type=TokenCredit)
    parsed = parser.parse_args([f"--credit={text}"])
    try:
        return parser.instantiate(parsed).credit
    except ValueError as error:  # jsonargparse wraps whatever a constructor raises
        raise ConfigError(one_line(str(error))) from error
