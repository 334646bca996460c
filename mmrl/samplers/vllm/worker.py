"""What mmrl runs inside vLLM's workers."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mmrl.utils.errors import brief


class VLLMWorker:
    """Give this to ``vllm serve`` as ``--worker-extension-cls mmrl.samplers.VLLMWorker``.

    vLLM mixes it into its worker class. Its methods are for mmrl's samplers alone.
    """

    _mmrl_stamp: str | None = None

    def mmrl_describe(self: Any) -> dict[str, Any]:
        """The settings that a sampler depends on, and which weights are loaded."""
        from vllm import __version__

        config = self.vllm_config.model_config
        return {
            "version": __version__,
            "model": config.model,
            "kind": model_kind(config.hf_config),
            "dtype": str(config.dtype).removeprefix("torch."),
            "max_model_len": config.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "normalises": bool(config.multimodal_config and config.multimodal_config.mm_device_do_normalize),
            "quantization": config.quantization,
            "logp_before_truncation": hasattr(self.model_runner.sampler, "_sample_random"),
            "stamp": self._mmrl_stamp,
        }

    def mmrl_load(self: Any, weights: Iterable[tuple[str, Tensor]] | str, stamp: str) -> dict[str, Any]:
        """Replace all the weights, from pairs or from a folder of safetensors files. Returns any error as "fault"."""
        self._mmrl_stamp = None
        _keep_logp_before_truncation(self.model_runner.sampler)
        error = _reload(self, weights)
        if error is None:
            self._mmrl_stamp = stamp
        elif self.vllm_config.parallel_config.data_parallel_size > 1:
            raise RuntimeError(error)  # a server passes on the reply of its first replica alone
        return {"fault": error}


def model_kind(config: Any) -> str:
    """Tells apart the sizes of one family. A load that fails on a tensor's shape leaves an engine unusable."""
    text = config.get_text_config()
    return f"{config.model_type} model of {text.num_hidden_layers} layers and width {text.hidden_size}"


def _keep_logp_before_truncation(sampler: Any) -> None:
    """Have vLLM's sampler report log-probs from after the bans and the temperature, but before top-k and top-p.

    It has no such mode. Those from after top-p are up to -log(top_p) too high, which would pass for a sampler gap and
    shift each importance weight. A batch that truncates nothing is sampled as before.
    """
    sample = getattr(type(sampler), "_sample_random", None)
    if sample is None:
        return

    def wrapper(
        logits: Tensor, slots: Any, host_slots: Any, positions: Any, top_k: Any, top_p: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        copy = logits if top_k is None and top_p is None else logits.clone()  # it truncates in place
        return sample(sampler, copy, slots, host_slots, positions, top_k, top_p, *args, **kwargs)[0], logits

    sampler._sample_random = wrapper


def _reload(worker: Any, weights: Iterable[tuple[str, Tensor]] | str) -> str | None:
    if isinstance(weights, str):
        if not (files := sorted(Path(weights).glob("*.safetensors"))):
            return f"it cannot read {weights}. Set --model.sampler.weights_dir to a folder that it shares with rank 0"
        weights = _read(files)
    model = worker.get_model()
    load_weights, filled, unread = model.load_weights, set(), dict[str, None]()

    def recording(pairs: Iterable[tuple[str, Tensor]]) -> set[str]:
        names = load_weights(pairs)
        filled.update(names)
        return names

    # reload_weights only logs the tensors that it got no values for, and says nothing of those that it ignores.
    model.load_weights = recording
    try:
        worker.reload_weights(weights_iterator=_watched(weights, unread))
    except Exception as error:
        return f"{brief(error)}. Check that it runs the same model as the trainer, and start it afresh"
    finally:
        del model.load_weights
    _repack_head(model)
    stale = [name for name, _ in model.named_parameters() if name not in filled]
    for names, what in [(stale, "it got no values for"), (list(unread), "it ignored")]:
        if names:
            return (
                f"{what} {len(names)} tensor(s), such as {', '.join(names[:3])}. Check that it runs the same model as "
                "the trainer, vision encoder included, and that tie_word_embeddings is right in the model's config"
            )
    return None


def _repack_head(model: Any) -> None:
    """On a CPU the LM head runs from a packed copy, which vLLM 0.32 leaves stale if the head is tied."""
    for name, layer in model.named_modules():
        if name.endswith("lm_head") and hasattr(layer, "cpu_linear"):
            from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

            dispatch_cpu_unquantized_gemm(layer, remove_weight=False)


def _read(files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (it is not a dict)
                yield name, file.get_tensor(name)


def _watched(weights: Iterable[tuple[str, Tensor]], unread: dict[str, None]) -> Iterator[tuple[str, Tensor]]:
    for name, values in weights:
        watched = values.as_subclass(_Watched)
        watched.mmrl_name, watched.mmrl_unread, unread[name] = name, unread, None
        yield name, watched


class _Watched(Tensor):
    """Strikes its name off a list when it is used. vLLM renames and fuses tensors, so names cannot tell."""

    mmrl_name: str
    mmrl_unread: dict[str, None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, cls):
                    each.mmrl_unread.pop(each.mmrl_name, None)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
