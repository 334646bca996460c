"""What a module knows of where it came from and how it was made, and how that goes through a checkpoint."""

import os
import warnings
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

from mmrl.policy.loading import is_untied
from mmrl.policy.origin import Origin, find_origin
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.stored_weights import frozen_names, has_other_base, misfit
from mmrl.scaling.checkpoints import check_checkpoint, read_anywhere
from mmrl.scaling.ranks import Ranks
from mmrl.training.hyperparameters import class_to_load, defaults_of, restore_options
from mmrl.utils.arguments import KeepsArguments, path_of, plain
from mmrl.utils.errors import require
from mmrl.utils.formats import CHECKPOINT_VERSION


class Checkpointed(KeepsArguments, LightningModule):
    """The part of ``PolicyModule`` that saves and restores it.

    Attributes:
        model_name: What the run starts from. For a loaded model, the name that it was loaded by.
    """

    policy: Policy
    policy_options: PolicyOptions
    processor_kwargs: dict[str, Any] | None
    ranks: Ranks
    seed: int
    _origin_options: dict[str, Any]
    _left_out: str | None = None  # why load_from_checkpoint could not restore every option

    def _keep_model(self, model: Any) -> None:
        named = isinstance(model, str | os.PathLike)
        self.model_name: str = os.fspath(model) if named else getattr(model, "name_or_path", "")
        self._loaded = [] if named else [model]  # in a list, or it would be a submodule
        self._untrained: list[Any] = []

    def _keep_options(self) -> None:
        """Set ``hparams``, which loggers and checkpoints take."""
        options = defaults_of(type(self)) | {name: value for name, value in self._arguments.items() if name != "*"}
        lora = self.policy_options.lora
        self._options = options | plain(
            {
                "model_name": self.model_name,
                "processor_kwargs": self.processor_kwargs,
                "freeze_vision": self.policy_options.freeze_vision,
                "lora": lora and asdict(lora),
                "speedups": options.get("speedups") and asdict(self.policy_options.speedups),
            }
        )
        self.save_hyperparameters(deepcopy(self._options))

    @cached_property
    def origin(self) -> Origin:
        """Where the config, the processor and the starting weights come from."""
        model = self._loaded[0] if self._loaded else self.model_name
        return find_origin(model, processor_kwargs=self.processor_kwargs, **self._origin_options)

    def _reference_origin(self) -> Origin:
        """The starting weights again. A loaded model is trained in place, so it is copied while it still has them."""
        if not self._loaded or self.policy.sharded:
            return self.origin
        require(
            bool(self._untrained) or self.policy.version == 0,
            "The loaded model has changed since it was given, so it cannot be the reference. Make a new module.",
        )
        return replace(self.origin, model=self._untrained.pop() if self._untrained else deepcopy(self.policy.model))

    @property
    def _leaves_base_out(self) -> bool:
        """A loaded model may differ from any files, so its checkpoints hold all of it."""
        return bool(self.policy_options.lora) and not self._loaded

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        model = self.policy.model
        stacks = model.peft_config["default"].target_parameters if self.policy_options.lora else None
        checkpoint["mmrl"] = {
            "format_version": CHECKPOINT_VERSION,
            "seed": self.seed,
            "class": path_of(type(self)),
            "given": list(self._arguments),
            "origin": self.origin.state(),
            "lora_stacks": sorted(stacks or []),
            "untied": is_untied(model, self.policy.adapter.config),
        }
        checkpoint["hyper_parameters"] = deepcopy(self._options)
        if self._leaves_base_out:
            frozen = frozen_names(self)
            checkpoint["state_dict"] = {
                name: each for name, each in checkpoint["state_dict"].items() if name not in frozen
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_checkpoint(checkpoint, "This checkpoint")
        own, trained = self.state_dict(), checkpoint["hyper_parameters"].get("lora")
        if trained:
            checkpoint["state_dict"] = {name: own[name] for name in frozen_names(self)} | checkpoint["state_dict"]
        difference = misfit(checkpoint["state_dict"], own)
        with self.ranks.together():  # under FSDP, rank 0 alone has read the base
            if has_other_base(checkpoint, self.origin.sample):
                difference = difference or "its adapters were trained on other weights"
            require(
                difference is None,
                f"The checkpoint's weights do not fit {self.model_name!r} ({difference}). It was trained from "
                f"{checkpoint['hyper_parameters']['model_name']!r}. To resume, use the config.yaml of its run folder. "
                "To start a new run from it, give it as --model.model_name.",
            )
        lora = self.policy_options.lora
        if trained and lora and trained["alpha"] != lora.alpha:
            warnings.warn(
                f"The checkpoint's adapters were trained with an alpha of {trained['alpha']}, and the config's is "
                f"{lora.alpha}, which rescales them. Set --model.lora.alpha {trained['alpha']} for the same model.",
                stacklevel=1,
            )
        if self._loaded and self.policy.version == 0 and not (lora or self.policy.sharded):
            self._untrained = [deepcopy(self.policy.model).cpu()]
        self.seed = checkpoint["mmrl"]["seed"]
        self.policy.forget_features(everything=True)
        self.policy.version += 1

    @_restricted_classmethod
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: str | os.PathLike[str] | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        trust_checkpoint: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """The module that wrote a checkpoint of any kind, with its weights and all of its options.

        Args:
            checkpoint_path: A file, a sharded folder, a URL or an open file.
            map_location: As for ``torch.load``. Default: the device that it was saved from, if there is one.
            hparams_file: A YAML or CSV file of options, in the place of the stored ones.
            strict: As for ``load_state_dict``.
            weights_only: False also unpickles objects, which can run any code.
            trust_checkpoint: Whether its options may import your code, as a reward file, or reach another machine, as
                a judge. Default: ask at a terminal, and else no. Those that may not are left out, with a warning.
            kwargs: Options in the place of the stored ones. ``trust_remote_code`` is never taken from a checkpoint.
        """
        checkpoint = read_anywhere(checkpoint_path, weights_only, map_location or _saved_device)
        described = checkpoint
        if hparams_file is not None:
            read: Any = (
                load_hparams_from_tags_csv if str(hparams_file).lower().endswith(".csv") else load_hparams_from_yaml
            )
            options = read(hparams_file)
            described = checkpoint | {"hyper_parameters": {"model_name": ""} | options}
            kwargs = {name: options[name] for name in ["model_name"] if name in options} | kwargs
        cls = class_to_load(cls, checkpoint)
        options, left_out = restore_options(cls, described, kwargs, trust_checkpoint)
        module = cls(**options)
        if left_out:
            module._left_out = left_out
            warnings.warn(left_out, stacklevel=2)
        device = next(iter(checkpoint["state_dict"].values())).device
        module.configure_model()
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading if strict is None else strict)
        return module.to(map_location if isinstance(map_location, str | torch.device) else device)


def _saved_device(storage: Any, location: str) -> Any:
    """For ``torch.load``: None restores a tensor to where it was."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator and location.startswith(accelerator.type) else storage
