"""vLLM inside each training process, asleep while the policy learns."""

import gc
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.base import SamplerRun
from mmrl.samplers.branches import Branch
from mmrl.samplers.native import NativeSampler
from mmrl.samplers.turns import Turns
from mmrl.samplers.vllm.base import INSTALL, Engine, Reply, Request, VLLMBase, check_loaded, is_installed, sending
from mmrl.samplers.vllm.media import by_modality
from mmrl.samplers.vllm.parallel import TensorParallel
from mmrl.scaling.randomness import random_states, set_random_states
from mmrl.scaling.ranks import OtherRankError, Ranks
from mmrl.utils.errors import ConfigError, MMRLError, at_least_one, brief, require

_FIXED = {
    "distributed_executor_backend": "external_launcher",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "worker_extension_cls": "mmrl.samplers.VLLMWorker",
    "load_format": "dummy",  # the policy's weights come before the first completion
    "quantization": None,
    "logprobs_mode": "processed_logprobs",
    "generation_config": "vllm",
    "mm_device_do_normalize": False,
    "mm_processor_cache_gb": 0,
    "seed": 0,
}
# On by default in vLLM 0.35, where it caps all of torch's memory in the process, the trainer's too.
_EXTENSIBLE = "enable_extensible_kv_cache"
_WITHOUT_VLLM = (
    "vLLM is not installed, so the native sampler is used, with the same top_k, top_p and max_answers. "
    "Expect slower sampling on a GPU: it has no continuous batching, and a sharded model's weights must be gathered "
    "to decode. gpu_memory_utilization, tensor_parallel_size and engine_kwargs have no effect. "
    f"Run {INSTALL}, or set --model.sampler native to choose this."
)


def engine_dtype(precision: str) -> str:
    """The engine's dtype under one of Lightning's precisions."""
    return "float32" if precision == "32-true" else "bfloat16"


class VLLMSampler(VLLMBase):
    """Runs a vLLM engine on the ranks' own GPUs. It wakes to sample, takes the weights, and gives its memory back.

    Where vLLM is not installed it warns, and ``NativeSampler`` samples with the same top_k, top_p and max_answers.

    Args:
        gpu_memory_utilization: The share of the GPU that the engine takes while awake, for its weights and KV cache.
        engine_kwargs: Further arguments of ``vllm.LLM``, such as max_model_len or enforce_eager.
        tensor_parallel_size: How many ranks share one engine. Each then holds that share of its weights.
        top_k: Sample from this many of the likeliest tokens. 0 is off.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. 1 is off.
        max_answers: The most completions that are decoded at once, for each rank. Default: vLLM's own limit.
        replay_routing: For a mixture of experts, train each token through the experts that it was sampled with.
    """

    def __init__(
        self,
        gpu_memory_utilization: float = 0.4,
        engine_kwargs: dict[str, Any] | None = None,
        tensor_parallel_size: int = 1,
        top_k: int = 0,
        top_p: float = 1.0,
        max_answers: int | None = None,
        replay_routing: bool = False,
    ) -> None:
        super().__init__(top_k, top_p, replay_routing)
        require(
            0 < gpu_memory_utilization < 1,
            f"gpu_memory_utilization must be above 0 and below 1, got {gpu_memory_utilization}. Try 0.4.",
        )
        at_least_one(tensor_parallel_size=tensor_parallel_size, max_answers=max_answers)
        self._options = {"gpu_memory_utilization": gpu_memory_utilization, "tensor_parallel_size": tensor_parallel_size}
        if max_answers:
            self._options["max_num_seqs"] = max_answers * tensor_parallel_size
        if replay_routing:
            self._options |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}  # the first needs it
        for name in engine_kwargs or {}:
            advice = " To spread an engine over GPUs, set --model.sampler.tensor_parallel_size."
            require(
                name not in {*_FIXED, *self._options, _EXTENSIBLE, "model", "enable_sleep_mode"},
                f"VLLMSampler sets {name} itself. Take it out of --model.sampler.engine_kwargs."
                + advice * name.endswith("parallel_size"),
            )
        self.gpu_memory_utilization = gpu_memory_utilization
        self.engine_kwargs = engine_kwargs or {}
        self.tensor_parallel_size = tensor_parallel_size
        self.max_answers = max_answers
        self._defaults: dict[str, Any] = {"max_model_len": -1, "disable_log_stats": True}  # -1: the most that fits
        self._llm: Any = None
        self._module: SamplerRun | None = None
        self._device = torch.device("cpu")
        self._owns_group = False
        self._warned = False
        self._awake = False
        self._loaded: tuple[ref[Policy], int] | None = None  # whose weights the engine has, and their version
        self._parallel: TensorParallel | None = None
        self._submitted = 0

    @cached_property
    def _native(self) -> NativeSampler | None:
        """The fallback where vLLM is not installed."""
        if is_installed():
            return None
        return NativeSampler(self.top_k, self.top_p, self.max_answers, replay_routing=self.replay_routing)

    def check(self, module: SamplerRun) -> None:
        lacking = [rank for rank, lacks in enumerate(module.ranks.gather(self._native is not None)) if lacks]
        require(
            len(lacking) in (0, module.ranks.count),
            f"vLLM is installed for some ranks, but not for {lacking}. Give every node the same environment.",
        )
        if self._native:
            self._native.check(module)
            if module.ranks.rank == 0 and not self._warned:
                warnings.warn(_WITHOUT_VLLM, stacklevel=1)
            self._warned = True
            return
        super().check(module)
        self._check_parallelism(module)
        for kind, most in self.engine_kwargs.get("limit_mm_per_prompt", {}).items():
            require(
                not isinstance(most, int) or not most or most > module.sampling.observation_media,
                f"vLLM's limit_mm_per_prompt is {most} for {kind}s, and an episode may be shown "
                f"{module.sampling.observation_media} beside its prompt's. Raise it, or lower "
                "--model.max_observation_media.",
            )
        from vllm.platforms import current_platform

        device = module.trainer.strategy.root_device.type
        require(
            current_platform.device_type == device,
            f"The trainer runs on {device}, and this build of vLLM on {current_platform.device_type or 'nothing here'}"
            ". Change --trainer.accelerator, or set --model.sampler native.",
        )
        self._module = module
        self._defaults |= {name: value for name, value in module.origin.hub_options.items() if value}
        self._defaults["dtype"] = engine_dtype(module.trainer.precision)
        if module.max_prompt_tokens:
            longest = module.max_prompt_tokens + module.sampling.max_new_tokens + module.sampling.observation_tokens
            self._defaults["max_model_len"] = min(longest, module.preparer.adapter.context_length or longest)

    def _check_parallelism(self, module: SamplerRun) -> None:
        size, heads = self.tensor_parallel_size, module.preparer.adapter.config.get_text_config().num_attention_heads
        require(
            module.ranks.count % size == 0 and heads % size == 0,
            f"tensor_parallel_size must divide the number of ranks, {module.ranks.count}, and the model's attention "
            f"heads, {heads}; got {size}. Change --model.sampler.tensor_parallel_size.",
        )

    def serving(self, policy: Policy, ranks: Ranks) -> AbstractContextManager[None]:
        return self._native.serving(policy, ranks) if self._native else self._serving(policy, ranks)

    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        return (self._native or super().__call__)(policy, prompts, sampling, signals)

    @contextmanager
    def _serving(self, policy: Policy, ranks: Ranks) -> Iterator[None]:
        self._device = policy.device
        try:
            with self._isolated():
                self._engine = self._wake(policy, ranks)
            with self._sharing(ranks):
                yield
        except BaseException:
            self._loaded = None
            raise
        finally:
            self._engine = None
            with self._isolated():
                self._rest()

    def _wake(self, policy: Policy, ranks: Ranks) -> dict[str, Any]:
        """Leave the engine awake, with the policy's weights and empty caches. Returns its description."""
        current, asleep = (ref(policy), policy.version), not self._awake
        with ranks.together():
            self._llm = self._llm or self._start(policy)
            if asleep:
                self._wake_up("weights")
            engine = self._llm.collective_rpc("mmrl_describe")[0]
        if self._loaded != current:
            with sending(policy, ranks, engine["dtype"]) as weights:
                check_loaded(self._llm.collective_rpc("mmrl_load", args=(weights, str(policy.version))))
            self._loaded = current
        with ranks.together():
            if asleep:
                self._wake_up("kv_cache")
            self._llm.llm_engine.reset_encoder_cache()
            if not self._llm.reset_prefix_cache():
                raise MMRLError("vLLM could not clear its prefix cache. Its log has the cause.")
        return engine

    def _wake_up(self, part: str) -> None:
        self._free_cached_memory()
        self._llm.wake_up([part])
        self._awake = True

    def _free_cached_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # vLLM cannot use what torch's allocator keeps for later

    def _rest(self) -> None:
        """Give back the memory if an update may come next, and keep the weights if they may be wanted again."""
        module = self._module if self._loaded else None
        # An update always follows a training batch's own sampling, so after an evaluation there is no need to sleep.
        if not self._awake or (module and not module.trainer.training):
            return
        if getattr(module, "dynamic_sampling", False):
            self._llm.sleep(1)  # the weights wait in host memory
        else:
            self._loaded = None
            self._llm.sleep(2)
        self._awake = False

    @contextmanager
    def _sharing(self, ranks: Ranks) -> Iterator[None]:
        if self.tensor_parallel_size == 1:
            yield
            return
        from vllm.distributed import get_tp_group

        self._parallel = TensorParallel(self._run, ranks, get_tp_group().device_group, self._device)
        try:
            with ranks.serving(self._parallel), ranks.together():
                yield
        finally:
            self._parallel = None

    def _start(self, policy: Policy) -> Any:
        """A sleeping engine. All ranks build theirs together."""
        from vllm import LLM, EngineArgs

        self._free_cached_memory()
        on_gpu = self._device.type == "cuda"
        if not dist.is_initialized():
            # vLLM needs a process group, and would open a port for its own.
            dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
            self._owns_group = True
        options = {"dtype": policy.model.dtype, **self._defaults, **self.engine_kwargs, **_FIXED}
        options |= {**self._options, "enable_sleep_mode": on_gpu}
        if hasattr(EngineArgs, _EXTENSIBLE):
            options[_EXTENSIBLE] = False
        try:
            with _environment(RANK=str(dist.get_rank()), LOCAL_RANK=str(self._device.index or 0)):
                llm = LLM(policy.adapter.config.name_or_path, **options)
        except Exception as error:
            # Other ranks may be blocked inside vLLM, so ``together`` must not try to notify them.
            raise (ConfigError if dist.get_world_size() == 1 else OtherRankError)(
                f"vLLM did not start ({brief(error)}). Check --model.sampler.engine_kwargs, and that "
                f"gpu_memory_utilization ({self.gpu_memory_utilization}) holds the model and fits beside the trainer. "
                "A larger tensor_parallel_size leaves each GPU less of the model."
            ) from error
        llm.sleep(2)
        return llm

    def _generate(self, requests: Iterator[Request]) -> list[Reply]:
        return (self._parallel or self._run)(requests)

    def _run(self, requests: Iterable[Request]) -> list[Reply]:
        replies: dict[str, Reply] = {}
        with self._isolated():
            names = [self._submit(request) for request in requests]
            while self._llm.llm_engine.has_unfinished_requests():
                replies |= self._step()
        return [replies[name] for name in names]

    def _submit(self, request: Request) -> str:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        self._submitted += 1  # vLLM sorts by name, so ranks that share an engine must agree
        settings = SamplingParams(**request.settings, output_kind=RequestOutputKind.FINAL_ONLY)
        # LLM.generate would run vLLM's own processor on the prompts.
        self._llm.llm_engine.add_request(str(self._submitted), _engine_input(request), settings)
        return str(self._submitted)

    def _step(self) -> dict[str, Reply]:
        return {output.request_id: _reply(output) for output in self._llm.llm_engine.step() if output.finished}

    def turns(self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[tuple[int, Turns]]:
        return (self._native.turns if self._native else super().turns)(policy, prompts, sampling)

    def branch(self, policy: Policy, branches: Sequence[Branch], sampling: Sampling) -> Rollouts:
        return (self._native.branch if self._native else super().branch)(policy, branches, sampling)

    @contextmanager
    def _queue(self) -> Iterator[Engine]:
        if self._parallel:
            yield _in_rounds(self._parallel)
        else:
            with self._isolated():
                yield Engine(self._submit, self._step)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keep Lightning's precision from vLLM, and vLLM's seeding and settings from the trainer."""
        states = random_states(self._device)
        dtype, matmul = torch.get_default_dtype(), torch.get_float32_matmul_precision()
        threads, set_threads = torch.get_num_threads(), torch.set_num_threads  # its CPU build disables that function
        torch.set_default_dtype(torch.float32)
        try:
            with torch.autocast(self._device.type, enabled=False), torch.no_grad():
                yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_float32_matmul_precision(matmul)
            set_random_states(states, self._device)
            torch.set_num_threads = set_threads
            if torch.get_num_threads() != threads:
                set_threads(threads)

    def close(self) -> None:
        if self._native:
            self._native.close()
        if self._awake:  # a shutdown alone may not give the GPU's memory back
            self._llm.sleep(2)
        self._module, self._loaded, self._awake = None, None, False
        if self._llm is not None:
            engine, self._llm = self._llm.llm_engine, None
            # The whole engine's shutdown destroys the default process group, which may be the trainer's.
            (engine.engine_core if self._owns_group else engine.model_executor).shutdown()
            del engine
            gc.collect()
        if self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
        self._owns_group = False


def _in_rounds(run: TensorParallel) -> Engine:
    """Ranks that share an engine must agree on its requests, so it runs those that wait to their end."""
    waiting: dict[object, Request] = {}

    def submit(request: Request) -> object:
        waiting[name := object()] = request
        return name

    def finished() -> dict[object, Reply]:
        names = list(waiting)
        return dict(zip(names, run(map(waiting.pop, names)), strict=True))

    return Engine(submit, finished)


def _engine_input(request: Request) -> Any:
    from vllm.inputs import mm_input, tokens_input
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    if not request.items:
        return tokens_input(request.ids)
    kinds = by_modality(request.items).items()
    return mm_input(
        request.ids,
        MultiModalKwargsItems({kind: [item.for_vllm() for item in items] for kind, items in kinds}),
        {kind: [item.key for item in items] for kind, items in kinds},
        {kind: [PlaceholderRange(item.offset, item.length) for item in items] for kind, items in kinds},
    )


def _reply(output: Any) -> Reply:
    outputs = sorted(output.outputs, key=lambda each: each.index)
    completions = [
        (list(each.token_ids), [top[token].logprob for token, top in zip(each.token_ids, each.logprobs, strict=True)])
        for each in outputs
    ]
    return Reply(list(output.prompt_token_ids), completions, [each.routed_experts for each in outputs])


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
