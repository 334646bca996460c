"""``mmrl export``: a checkpoint as a folder that transformers, or PEFT, and vLLM load."""

import argparse
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mmrl.utils.errors import ConfigError, MMRLError, brief, require


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and export."""
    parser = argparse.ArgumentParser("mmrl export", description=__doc__.partition(": ")[2], allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="plain, sharded or LoRA: RUN_FOLDER/checkpoints/last.ckpt")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapters alone, as PEFT does")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: that of the checkpoint")
    parser.add_argument("--model_name", help="the model that was trained, if it has moved since")
    parser.add_argument("--processor", help="a folder or a Hub id (default: the one that it was trained with)")
    parser.add_argument("--weights_only", choices=["true", "false"], default="true", help="false to trust the file")
    add_trust_option(parser)
    options = parser.parse_args(words)
    folder = options.folder.absolute()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{options.folder} exists and is not an empty folder. Choose a new one; nothing was overwritten.",
    )
    from safetensors import SafetensorError

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial-", dir=folder.parent))
        try:
            origin = _export(options, partial / "model")
            (partial / "model").replace(folder)
        finally:
            shutil.rmtree(partial)
    except (OSError, SafetensorError) as error:
        raise MMRLError(f"Cannot write {options.folder} ({brief(error)}). Make room, or choose another.") from error
    except ConfigError as error:
        raise ConfigError(
            re.sub(r"--model\.(?=(model_name|processor|trust_remote_code)\b)", "--", str(error))
        ) from error
    print(f"Exported to {options.folder}")
    if origin.chat_template_kwargs:
        print(f"It was trained with chat_template_kwargs {origin.chat_template_kwargs}. Give them wherever it is run.")


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    """``--trust_remote_code``, alone or with true or false, as ``fit`` spells it."""
    parser.add_argument(
        "--trust_remote_code",
        nargs="?",
        choices=["true", "false"],
        const="true",
        default="false",
        help="run the code in the model's own files",
    )


def _export(options: argparse.Namespace, folder: Path) -> Any:
    import torch

    from mmrl.policy.loading import load_adapter, load_model
    from mmrl.policy.origin import checkpoint_origin
    from mmrl.scaling.checkpoints import weights_dtype

    weights_only = options.weights_only == "true"
    origin = checkpoint_origin(options.checkpoint, options.model_name, weights_only)
    origin.trust_remote_code = options.trust_remote_code == "true"
    origin.processor = options.processor or origin.processor
    adapter, dtype = load_adapter(origin), options.dtype and getattr(torch, options.dtype)
    if options.adapter:
        base = os.path.abspath(origin.base) if os.path.exists(origin.base) else origin.base
        task = None if adapter.reads_media else "CAUSAL_LM"
        _adapters(origin, adapter.config).save(folder, base, origin.revision, dtype, task)
    else:
        trained = weights_dtype(options.checkpoint, weights_only)
        load_model(origin, adapter.config, trained).to(dtype or trained).save_pretrained(folder)
    adapter.processor.save_pretrained(folder)
    return origin


def _adapters(origin: Any, config: Any) -> Any:
    """The checkpoint's adapters, and those that the run started from, as one adapter on the base."""
    from mmrl.policy.loading import empty_model
    from mmrl.policy.origin import Checkpoint
    from mmrl.policy.peft_adapters import PeftAdapter, stacked
    from mmrl.scaling.checkpoints import read_checkpoint, read_index

    fix = (
        "An adapter needs a model's folder as its base: export that starting point as a whole model, and give its "
        "folder as --model_name."
    )
    found = []
    for change in reversed(origin.changes):
        if not isinstance(change, Checkpoint):
            found.append(PeftAdapter.read(change))
            continue
        require(
            bool(read_index(change.path, change.weights_only)["hyper_parameters"].get("lora")),
            f"The run started from {change.path}, which trained every weight. {fix}"
            if found
            else f"{change.path} was trained without LoRA, so it has no adapter. Export it without --adapter.",
        )
        checkpoint = read_checkpoint(change.path, trained=[], weights_only=change.weights_only)
        found.append(PeftAdapter.of_checkpoint(str(change.path), checkpoint))
        if checkpoint["mmrl"].get("origin", {}).get("was_loaded"):
            warnings.warn(
                f"{change.path} was trained on a model that was loaded in Python. If that had been changed, the "
                f"adapter does not suit {origin.base!r}: export without --adapter.",
                stacklevel=1,
            )
    modules = dict(empty_model(origin, config).named_modules())
    for each in found:
        if unknown := [name for name in each.layers if name not in modules]:
            raise ConfigError(f"{each.name} adapts {unknown[0]}, which {origin.base!r} lacks. Check --model_name.")
    return stacked(found[::-1], fix)
