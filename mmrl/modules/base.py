"""A policy inside a LightningModule: loading, sampling and evaluation. ``TrainingModule`` adds the training."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging

from mmrl.environments import Environment, Tool
from mmrl.environments.factory import Environments, rewards_with
from mmrl.environments.multi_turn import MultiTurn
from mmrl.modules.checkpointed import Checkpointed
from mmrl.policy.adapters import Adapter
from mmrl.policy.conversation import Conversation
from mmrl.policy.loading import load_adapter, load_policy, load_sharded_policy
from mmrl.policy.lora import LoRA
from mmrl.policy.origin import Origin
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.preparer import Preparer
from mmrl.policy.speedups.kernels import Speedups, set_cudnn_attention
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.rewards import Reward
from mmrl.samplers import Sampler
from mmrl.samplers.names import ShortName, as_sampler
from mmrl.scaling.checkpoints import use_checkpoint_files
from mmrl.scaling.randomness import random_states, set_random_states
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.strategy import FSDP, timeout_of
from mmrl.training.batches import Batch
from mmrl.training.checks import check_strategy
from mmrl.training.evaluate import Evaluator
from mmrl.training.precision import WEIGHT_DTYPES, float32_by_default
from mmrl.utils.errors import at_least_one, not_negative, require


class PolicyModule(Checkpointed):
    """Samples completions from a vision-language model, and scores them.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        revision: A branch, tag or commit of a model on the Hub.
        trust_remote_code: Run the code in the model's own files.
        attn_implementation: As in transformers. On the packed path it applies to the vision encoder alone.
        processor: A Hub id or a folder, or in Python a loaded processor or tokenizer. Default: the model's.
        processor_kwargs: Settings for the model's processor, such as the image size.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        reply_prefix: A text that starts every reply, in evaluation too. It ends the prompt, and rewards see it.
        rewards: Each is a built-in reward, a ``Reward`` of your own, or ``file.py:function``. Default: ExactAnswer.
        sampler: The generation backend: native, vllm, VLLMServerSampler or a ``Sampler`` of your own. Default: native.
        tools: What the model may call: CropImage, SampleFrames, ``file.py:function``, or verl's tool config file.
        environment_factory: Makes each episode's environment, in mmrl's, TRL's or DeepEyes' form: ``file.py:Class``,
            or a dict of those by the records' ``environment`` column.
        max_turns: With tools or an environment, the most turns of the model. ``max_new_tokens`` is for all of them.
        max_observation_tokens: The most tokens that come back to the model in an episode.
        max_observation_media: The most images and videos.
        tool_timeout: The seconds for one turn's calls. An episode that takes longer ends, and leaves its group.
        temperature: For sampling in training, and for every pass that scores those samples.
        max_new_tokens: A completion is truncated at this length.
        min_new_tokens: A completion cannot end before this length.
        max_prompt_tokens: A longer prompt, media included, is rejected. Default: what the model's context leaves.
        val_samples: Completions per prompt in validation, testing and prediction.
        val_temperature: Their temperature. 0 is greedy.
        pass_reward: The reward whose score of 1 is correct for pass@k. Default: the first that applies, except Format.
        freeze_vision: Freeze the vision encoder and its connector, and reuse their output.
        freeze_embeddings: Freeze the token embeddings and the LM head.
        lora: Train low-rank adapters, and none of the model's own weights.
        gradient_checkpointing: Recompute each decoder layer's activations in the backward pass, to save memory.
        micro_batch_tokens: The most tokens in a forward pass. It changes memory and speed, and never the gradient.
            Default: 4096, or on a CPU 512 more than the longest prompt, and at least twice that prompt.
        share_prefix: Prefill each prompt once for its whole group. Default: on for every model that can be packed.
        feature_cache_gb: Host memory, in GiB, in which a frozen vision encoder's output is kept for later epochs.
        speedups: Switches for the faster kernels, and for the patches of torch and transformers. Default: all are on.
    """

    def __init__(
        self,
        model_name: str,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
        processor: Any = None,
        processor_kwargs: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        reply_prefix: str | None = None,
        rewards: list[Reward | str] | None = None,
        sampler: Sampler | ShortName | None = None,
        tools: list[Tool | str] | None = None,
        environment_factory: Environment | str | dict[str, str] | None = None,
        max_turns: int = 5,
        max_observation_tokens: int = 8192,
        max_observation_media: int = 8,
        tool_timeout: float = 60.0,
        temperature: float = 1.0,
        max_new_tokens: int = 512,
        min_new_tokens: int = 0,
        max_prompt_tokens: int | None = None,
        val_samples: int = 1,
        val_temperature: float = 0.0,
        pass_reward: str | None = None,
        freeze_vision: bool = True,
        freeze_embeddings: bool = False,
        lora: LoRA | None = None,
        gradient_checkpointing: bool = False,
        micro_batch_tokens: int | None = None,
        share_prefix: bool | None = None,
        feature_cache_gb: float = 2.0,
        speedups: Speedups | None = None,
    ) -> None:
        super().__init__()
        require(temperature > 0, f"temperature must be positive, got {temperature}. Try 1.0.")
        require(val_temperature >= 0, f"val_temperature must be 0 (greedy) or more, got {val_temperature}.")
        at_least_one(max_new_tokens=max_new_tokens, val_samples=val_samples, micro_batch_tokens=micro_batch_tokens)
        require(
            0 <= min_new_tokens <= max_new_tokens,
            f"min_new_tokens must be from 0 to max_new_tokens ({max_new_tokens}), got {min_new_tokens}.",
        )
        require(
            val_samples == 1 or val_temperature > 0,
            f"val_samples is {val_samples}, but greedy completions are all the same. Set val_temperature above 0.",
        )
        lora = LoRA(**lora) if isinstance(lora, dict) else lora  # as a checkpoint holds them
        speedups = Speedups(**speedups) if isinstance(speedups, dict) else speedups
        self._keep_model(model_name)
        self._origin_options = {
            "revision": revision,
            "trust_remote_code": trust_remote_code,
            "attn_implementation": attn_implementation,
            "processor": processor,
            "chat_template_kwargs": chat_template_kwargs,
        }
        self.processor_kwargs = processor_kwargs
        self.max_prompt_tokens = max_prompt_tokens
        at_least_one(max_turns=max_turns, max_observation_tokens=max_observation_tokens)
        not_negative(max_observation_media=max_observation_media)
        require(0 < tool_timeout < 1e6, f"tool_timeout must be a positive number of seconds, got {tool_timeout}.")
        self.environments = Environments(tools or [], environment_factory) if tools or environment_factory else None
        require(
            not (reply_prefix and self.environments),
            "reply_prefix starts a reply of one turn, and with tools or an environment there are several. "
            "Take it out, and ask for that start in --data.system_prompt.",
        )
        self.reply_prefix = reply_prefix
        self.max_turns = max_turns
        self.tool_timeout = tool_timeout
        self.rewards = rewards_with(self.environments, rewards, pass_reward)
        self.sampler = as_sampler(sampler)
        self.sampling = Sampling(1, temperature, max_new_tokens, min_new_tokens)
        if self.environments:
            self.sampling.observation_tokens = max_observation_tokens
            self.sampling.observation_media = max_observation_media
        self.val_sampling = replace(self.sampling, group_size=val_samples, temperature=val_temperature)
        self.policy_options = PolicyOptions(
            share_prefix,
            freeze_vision,
            freeze_embeddings,
            gradient_checkpointing,
            micro_batch_tokens,
            feature_cache_gb,
            lora,
            speedups=speedups or Speedups(),
        )
        self.seed = torch.initial_seed()
        self.total_updates = math.inf
        self.ranks = Ranks()
        self._preparer: Preparer | None = None
        self._skipped: set[str] = set()
        self._evaluator = Evaluator(self, self._skipped)
        self._had_cudnn_attention = False
        self._keep_options()

    @property
    def preparer(self) -> Preparer:
        """Turns samples into this model's prompts. It needs the processor alone, and no weights."""
        if self._preparer is None:
            adapter = load_adapter(self.origin)
            limit = self.max_prompt_tokens
            if limit is None and adapter.context_length:
                limit = adapter.context_length - self.sampling.max_new_tokens
            require(
                limit is None or limit > 0,
                f"No room is left for a prompt in a context of {adapter.context_length} tokens. "
                "Lower --model.max_new_tokens, or set --model.max_prompt_tokens above 0.",
            )
            conversation = Conversation(adapter, self.environments.schemas) if self.environments else None
            self._preparer = Preparer(adapter, limit, conversation=conversation, reply_prefix=self.reply_prefix)
        return self._preparer

    @cached_property
    def multi_turn(self) -> MultiTurn | None:
        """What samples episodes, if the run has tools or an environment."""
        if self.environments is None or (conversation := self.preparer.conversation) is None:
            return None
        return MultiTurn(self.environments, conversation, self.max_turns, self.tool_timeout)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()) -> Rollouts:
        """Completions from the sampler, or with tools whole episodes. Call it within ``sampler.serving``."""
        if self.multi_turn:
            return self.multi_turn(self.sampler, self.policy, prompts, sampling)
        return self.sampler(self.policy, prompts, sampling, signals)

    def setup(self, stage: str) -> None:
        require(self._left_out is None, str(self._left_out))
        require(
            self.trainer.precision in WEIGHT_DTYPES,
            f"Precision {self.trainer.precision} is not supported. Set --trainer.precision to one of "
            f"{', '.join(WEIGHT_DTYPES)}.",
        )
        check_strategy(self.trainer)
        self.ranks = Ranks(self.global_rank, self.trainer.world_size, timeout_of(self.trainer.strategy))
        self.seed = self.ranks.gather(self.seed)[0]
        self.sampler.check(self)
        require(
            not (self.multi_turn and getattr(self.sampler, "replay_routing", False)),
            "replay_routing does not cover what tools return. Set --model.sampler.replay_routing false.",
        )
        if self.policy_options.speedups.no_cudnn_attention:
            self._had_cudnn_attention |= set_cudnn_attention(False)
        use_checkpoint_files(self.trainer.strategy, self.ranks)
        if self.trainer.num_sanity_val_steps:
            # Lightning's check of a few batches becomes a whole validation, which gives the score before training.
            self.trainer.num_sanity_val_steps = math.inf

    def configure_model(self) -> None:
        if not hasattr(self, "policy"):
            self.policy = self._load_policy(replace(self.policy_options, seed=self.seed))

    @property
    def _weight_dtype(self) -> torch.dtype:
        return WEIGHT_DTYPES[self.trainer.precision] if self._trainer else torch.float32

    def _load_policy(self, options: PolicyOptions, frozen: bool = False) -> Policy:
        origin = self._reference_origin() if frozen else self.origin
        return self._load(origin, self.preparer.adapter, options, self._weight_dtype, frozen)

    def _load(
        self, origin: Origin, adapter: Adapter, options: PolicyOptions, dtype: torch.dtype, frozen: bool
    ) -> Policy:
        if self._trainer and isinstance(self.trainer.strategy, FSDP):
            sharding = self.trainer.strategy.sharding
            return load_sharded_policy(origin, adapter, options, dtype, sharding, self.ranks, frozen)
        policy = load_policy(origin, adapter, options, dtype)
        return policy.requires_grad_(False).to(self.device) if frozen else policy

    def teardown(self, stage: str) -> None:
        if self._had_cudnn_attention:
            set_cudnn_attention(True)
        self.rewards.close()
        self._evaluator.close()
        self.sampler.close()

    def mark_progress(self, rollouts: Rollouts) -> None:
        """Set their ``step`` and ``progress``. Outside ``fit`` there is no progress."""
        fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        rollouts.step, rollouts.progress = self.global_step, self.global_step / self.total_updates if fitting else 0.0

    @torch.inference_mode(False)  # weights gathered in that mode could not be trained afterwards
    @torch.no_grad()
    @float32_by_default()
    def _evaluate(self, batch: Batch, stage: str) -> dict[str, Any]:
        return self._evaluator.step(batch, stage)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return self._evaluate(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return self._evaluate(batch, "test")

    @torch.inference_mode(False)
    @torch.no_grad()
    @float32_by_default()
    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """For each record, its ``id``, ``question``, reference ``answer`` and list of ``completions``."""
        return self._evaluator.predict(batch)

    def on_validation_epoch_start(self) -> None:
        self._rng_before_validation = random_states(self.device)
        self._count_swapped_weights()

    def _count_swapped_weights(self) -> None:
        """Weight averaging validates other weights than it trains, and a sampler may hold a copy of either."""
        self.policy.version += any(isinstance(each, WeightAveraging) for each in self.trainer.callbacks)  # type: ignore[attr-defined]

    def on_validation_epoch_end(self) -> None:
        # A resumed run may skip a validation that was due, so training must not depend on the RNG that it uses.
        set_random_states(self._rng_before_validation, self.device)
        self._count_swapped_weights()
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, stage: str) -> None:
        results = self._evaluator.results(stage)
        self._log(results, on_progress_bar=["val/reward"])
        if self.trainer.sanity_checking:  # Lightning logs nothing then
            for logger in self.loggers:
                logger.log_metrics(results, step=self.global_step)
                logger.save()

    def _log(self, results: dict[str, float], on_progress_bar: Collection[str] = ()) -> None:
        if self.trainer.state.fn == "fit":
            # Lightning would count batches from 0. This makes `step` the updates done, as max_steps counts them.
            results = {**results, "step": self.global_step}
        for name, value in results.items():
            exact = torch.tensor(value, dtype=torch.float32)
            self.log(name, exact, prog_bar=name in on_progress_bar, batch_size=1, rank_zero_only=True)
