"""``mmrl export``: a checkpoint as a folder that transformers and vLLM load."""

import argparse
import shutil
import tempfile
from pathlib import Path

from mmrl.utils.errors import require


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and export."""
    parser = argparse.ArgumentParser("mmrl export", description=__doc__.partition(": ")[2], allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="plain, sharded or LoRA: RUN_FOLDER/checkpoints/last.ckpt")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: that of the checkpoint")
    parser.add_argument("--model_name", help="the model that was trained, if it has moved since")
    parser.add_argument("--weights_only", choices=["true", "false"], default="true", help="false to trust the file")
    options = parser.parse_args(words)
    folder = options.folder.absolute()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{options.folder} exists and is not an empty folder. Choose a new one; nothing was overwritten.",
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=f"{folder.name}.partial-", dir=folder.parent))
    try:
        _export(options, partial / "model")
        (partial / "model").replace(folder)
    finally:
        shutil.rmtree(partial)
    print(f"Exported to {options.folder}")


def _export(options: argparse.Namespace, folder: Path) -> None:
    import torch

    from mmrl.policy.loading import load_adapter, load_policy
    from mmrl.policy.lora import LoRA
    from mmrl.policy.policy import PolicyOptions
    from mmrl.scaling.checkpoints import read_checkpoint

    checkpoint = read_checkpoint(options.checkpoint, trained=[], weights_only=options.weights_only == "true")
    settings = checkpoint["hyper_parameters"]
    weights = {name.removeprefix("policy."): values for name, values in checkpoint["state_dict"].items()}
    name = options.model_name or settings["model_name"]
    adapter = load_adapter(name, settings["processor_kwargs"])
    lora = settings["lora"] and LoRA(**settings["lora"])
    policy = load_policy(name, adapter, PolicyOptions(False, settings["freeze_vision"], lora=lora), "auto")
    require(
        {key: value.shape for key, value in weights.items()} == {k: v.shape for k, v in policy.state_dict().items()},
        f"The checkpoint's weights do not fit {name!r}. Set --model_name to the model that was trained.",
    )
    dtype = getattr(torch, options.dtype) if options.dtype else next(iter(weights.values())).dtype
    policy.to(next(iter(weights.values())).dtype).load_state_dict(weights)
    merged = {key: values.to(dtype) for key, values in policy.named_weights()}
    buffers = {key: values for key, values in policy.model.named_buffers() if f"model.{key}" in weights}
    policy.model.to(dtype).save_pretrained(folder, state_dict=merged | buffers)
    adapter.processor.save_pretrained(folder)
