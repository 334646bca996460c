"""Keeps the import paths of earlier releases working, in programs and in the class paths of configs."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module's released path, and its present one, both under ``mmrl``.
MOVED = {
    "callbacks.checkpoint": "callbacks.run.checkpoint",
    "callbacks.collapse": "callbacks.entropy.collapse",
    "callbacks.completions": "callbacks.run.completions",
    "callbacks.conflicts": "callbacks.entropy.conflicts",
    "callbacks.covariance": "callbacks.entropy.covariance",
    "callbacks.entropy_bonus": "callbacks.entropy.bonus",
    "callbacks.gap": "callbacks.run.sampler_gap",
    "callbacks.minimisation": "callbacks.entropy.minimisation",
    "callbacks.progress": "callbacks.run.progress",
    "callbacks.report": "callbacks.run.report",
    "callbacks.requeue": "callbacks.run.requeue",
    "callbacks.selection": "callbacks.entropy.selection",
    "callbacks.stare": "callbacks.entropy.stare",
    "callbacks.summary": "callbacks.run.summary",
    "callbacks.target": "callbacks.entropy.target",
    "callbacks.top_entropy": "callbacks.entropy.top_entropy",
    "callbacks.waste": "callbacks.run.rollout_monitor",
    "clip": "records.clip",
    "datamodules.arrow": "datamodules.readers.arrow",
    "datamodules.chat": "datamodules.layouts.chat",
    "datamodules.checking": "datamodules.check.records",
    "datamodules.csvfile": "datamodules.readers.csv_file",
    "datamodules.decoder": "datamodules.media.decoder_process",
    "datamodules.decoding": "datamodules.media.decode_frames",
    "datamodules.fetching": "datamodules.media.download",
    "datamodules.fields": "datamodules.layouts.fields",
    "datamodules.finding": "datamodules.readers.resolve",
    "datamodules.hub": "datamodules.readers.hub",
    "datamodules.images": "datamodules.media.load_image",
    "datamodules.jsonfile": "datamodules.readers.json_file",
    "datamodules.layout": "datamodules.layouts.convert",
    "datamodules.sources": "datamodules.samples",
    "datamodules.spans": "datamodules.readers.indexed_file",
    "datamodules.text": "datamodules.readers.encoding",
    "datamodules.trial": "datamodules.check.rewards",
    "datamodules.videos": "datamodules.media.load_video",
    "datamodules.wording": "datamodules.layouts.templates",
    "errors": "utils.errors",
    "formats": "utils.formats",
    "hooks": "training.hooks",
    "masked": "utils.masked",
    "modules.checks": "training.checks",
    "modules.gradient": "training.gradient",
    "modules.metrics": "training.metrics",
    "modules.pool": "training.dynamic_sampling",
    "modules.precision": "training.precision",
    "modules.resuming": "training.checkpoint_state",
    "modules.schedule": "training.schedule",
    "objectives.support": "objectives.top_k_bins",
    "part": "records.part",
    "pieces": "utils.token_offsets",
    "policy.attention": "policy.paths.attention",
    "policy.few_rows": "policy.speedups.decode_linear",
    "policy.inside": "policy.activations",
    "policy.packing": "policy.paths.packing",
    "policy.path": "policy.paths.base",
    "policy.plain": "policy.paths.plain",
    "policy.remaking": "policy.speedups.recompute",
    "policy.shared": "policy.paths.packed",
    "policy.tower": "policy.vision_encoder",
    "preparing": "policy.preparer",
    "preview": "records.thumbnails",
    "probing": "training.checks",
    "prompt": "records.prompt",
    "rewards.awaiting": "rewards.runtime.async_calls",
    "rewards.checks": "rewards.runtime.validation",
    "rewards.failures": "rewards.runtime.failures",
    "rewards.loading": "rewards.runtime.loading",
    "rewards.running": "rewards.runtime.runner",
    "rewards.signatures": "rewards.runtime.signatures",
    "rewards.tokens": "rewards.runtime.span_scores",
    "rollouts": "records.rollouts",
    "sample": "records.sample",
    "samplers.vllm_base": "samplers.vllm.base",
    "samplers.vllm_media": "samplers.vllm.media",
    "samplers.vllm_server": "samplers.vllm.server",
    "samplers.vllm_shared": "samplers.vllm.shared",
    "samplers.vllm_worker": "samplers.vllm.worker",
    "seeds": "utils.seeds",
    "tally": "utils.tally",
}


class MovedModules(MetaPathFinder, Loader):
    """Imports a moved module under its old path too."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        return ModuleSpec(name, self) if package == "mmrl" and path in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"mmrl.{MOVED[module.__name__.partition('.')[2]]}")
