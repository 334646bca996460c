"""A transformers model as a policy: it scores completions, and decodes them for a sampler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from mmrl.policy.adapters import Adapter, FamilyAdapter
from mmrl.policy.lora import LoRA, adapters_off, add_adapters, merged_weights
from mmrl.policy.paths.attention import ATTENTION
from mmrl.policy.paths.base import Decoder, Path, groups_of
from mmrl.policy.paths.choice import choose_path
from mmrl.policy.paths.episodes import EpisodeDecoder
from mmrl.policy.paths.language_model import LanguageModelPath
from mmrl.policy.paths.packed import SharedPrefixPath
from mmrl.policy.paths.packing import fill_batches, micro_batches, padded_batches, token_budget
from mmrl.policy.paths.padded import PaddedPath
from mmrl.policy.paths.plain import PlainPath
from mmrl.policy.paths.stems import Stem, StemCache
from mmrl.policy.routing import checkpoint_contexts
from mmrl.policy.speedups.attention_check import TOLERANCE, attention_error
from mmrl.policy.speedups.kernels import Kernels, Speedups
from mmrl.policy.speedups.varlen import kernel_name
from mmrl.policy.vision_encoder import VisionEncoder
from mmrl.policy.vocabulary import Vocabulary, entropy, in_chunks
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.scaling.sharding import gathered
from mmrl.utils.devices import is_accelerator, upload
from mmrl.utils.errors import require

# The signals that any forward pass can return.
PASS_SIGNALS = LOGP, ENTROPY, SIMILARITY = "logp", "entropy", "visual_similarity"

# Rotary frequencies, and the bias by which some routers choose their experts.
_EXACT_BUFFERS = ("inv_freq", "e_score_correction_bias")

T = TypeVar("T")


@dataclass
class PolicyOptions:
    """The options of ``GRPO`` that shape the policy. They are described there."""

    share_prefix: bool | None = None
    freeze_vision: bool = True
    freeze_embeddings: bool = False
    gradient_checkpointing: bool = False
    micro_batch_tokens: int | None = None
    feature_cache_gb: float = 2.0
    lora: LoRA | None = None
    seed: int = 0
    speedups: Speedups = field(default_factory=Speedups)


@dataclass
class Scores:
    """Per-token results of a forward pass."""

    logp: Float[Tensor, "batch token"]
    signals: dict[str, Float[Tensor, "batch token"]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reduction:
    """A further signal of a pass, taken from the whole distribution while a chunk of it exists.

    Attributes:
        name: The signal's.
        reduce: From some tokens' log-probs, and their places in ``completion_mask.nonzero()``, to a value for each.
    """

    name: str
    reduce: Callable[[Float[Tensor, "token vocabulary"], Int[Tensor, "token"]], Float[Tensor, "token"]] = field(
        compare=False
    )


class Policy(nn.Module):
    """Wraps any image-text or causal language model, and the adapter made from its processor."""

    def __init__(self, model: Any, adapter: Adapter, options: PolicyOptions) -> None:
        super().__init__()
        self.model = model
        self.adapter = adapter
        self.options = options
        self.version = 0  # counts changes to the weights, for a sampler that has a copy of them
        self.vocabulary = Vocabulary(model, adapter.tokenizer)
        self.kernels = Kernels(options.speedups)
        self.vision_encoder: VisionEncoder | None = None
        self.path: Path = PlainPath(model, adapter)
        self.path_name, self._path_reason = choose_path(adapter, options.share_prefix)
        if self.path_name != "plain":
            assert isinstance(adapter, FamilyAdapter)
            budget = int(options.feature_cache_gb * 2**30)
            self.vision_encoder = VisionEncoder(model, adapter, options.freeze_vision, budget)
            if self.path_name == "padded":
                self.path = PaddedPath(model, self.vision_encoder)
            else:
                model.get_decoder().set_attn_implementation(ATTENTION)
                self.path = SharedPrefixPath(
                    model, self.vision_encoder, options.micro_batch_tokens, options.speedups.recompute_activations
                )
        self._freeze()
        if options.lora:
            add_adapters(model, options.lora, options.seed)
        if options.gradient_checkpointing:
            require(
                model.supports_gradient_checkpointing,
                f"{type(model).__name__} has no gradient checkpointing. Set --model.gradient_checkpointing false.",
            )
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False, "context_fn": checkpoint_contexts})
            model.disable_input_require_grads()  # only reentrant checkpointing needs it

    def _freeze(self) -> None:
        head = self.model.get_output_embeddings()
        self.model.requires_grad_(not self.options.freeze_vision)
        self.model.get_decoder().requires_grad_(True)
        for module in (self.model.get_input_embeddings(), head):
            module.requires_grad_(not self.options.freeze_embeddings)

    def share_with(self, policy: "Policy") -> None:
        """As this policy's reference, share its frozen weights and vision features."""
        self.kernels = policy.kernels
        if not self.sharded:
            frozen = {name: value for name, value in policy.named_parameters() if not value.requires_grad}
            self.load_state_dict(frozen, strict=False, assign=True)
        if self.vision_encoder and policy.vision_encoder and policy.vision_encoder.frozen:
            self.vision_encoder.this_step, self.vision_encoder.budget = policy.vision_encoder.this_step, 0

    @property
    def device(self) -> torch.device:
        return self.vocabulary.eos_ids.device  # offloaded weights are elsewhere between passes

    @property
    def sharded(self) -> bool:
        return isinstance(self, FSDPModule)

    @property
    def layers_gathered(self) -> bool:
        """False while each decoder layer is all-gathered as it runs."""
        return not any(isinstance(weight, DTensor) for weight in self.model.get_decoder().parameters())

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of matmuls in a forward pass."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return self.model.get_input_embeddings().weight.dtype

    def gathered(self) -> AbstractContextManager[None]:
        """Gather all weights, so that ranks can run independently. Every rank must enter it, and only once."""
        return gathered(self)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Within this, a policy with LoRA is its own reference."""
        with adapters_off(self.model):
            self.forget_trained_features()
            yield
            self.forget_trained_features()

    def forget_trained_features(self) -> None:
        """The trained weights have changed, which may include the vision encoder's."""
        if not self.options.freeze_vision:
            self.forget_features()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The full weights under transformers' names, with LoRA merged. Every rank must exhaust this."""
        return merged_weights(self.model)

    def token_budget(self, prompts: Sequence[Prompt]) -> int:
        """The most tokens in a call of ``score`` that has more than one completion."""
        if self.sharded and isinstance(self.path, PlainPath):
            return 0  # the plain path calls each layer once per completion, and all ranks must make as many calls
        return token_budget(self.options.micro_batch_tokens, prompts, self.device)

    def micro_batches(self, rollouts: Rollouts, whole_groups: bool = False) -> list[list[int]]:
        """The rows to give each call of ``score``, so that it keeps to the token budget, if need be with one group."""
        budget, lengths = self.token_budget(rollouts.prompts), rollouts.read_lengths()
        if whole_groups:
            groups = list(rollouts.groups().items())
            sizes = [self.tokens_of(rollouts.prompts[index], [lengths[row] for row in rows]) for index, rows in groups]
            return [[row for place in run for row in groups[place][1]] for run in fill_batches(sizes, budget)]
        if not isinstance(self.path, PaddedPath):
            return micro_batches(rollouts, budget, self.path.shares_prefix)
        pairs = enumerate(zip(rollouts.group.tolist(), lengths, strict=True))
        return padded_batches({row: len(rollouts.prompts[index]) + length for row, (index, length) in pairs}, budget)

    def tokens_of(self, prompt: Prompt, lengths: Sequence[int]) -> int:
        """The tokens that a pass runs for a prompt and completions of these lengths."""
        return len(prompt) + sum(lengths) if self.path.shares_prefix else len(lengths) * (len(prompt) + max(lengths))

    def forward(self, work: Callable[[], T]) -> T:
        """Do some work with the model. FSDP's hooks are on this call."""
        self._set_mode()
        if self.options.freeze_vision or not torch.is_grad_enabled() or not dist.is_initialized():
            return work()
        # Ranks must have gradients for the same weights, even if one of them has only text.
        language = {*self.model.get_decoder().parameters(), *self.model.get_output_embeddings().parameters()}
        vision = [weight for weight in self.model.parameters() if weight.requires_grad and weight not in language]
        if not vision:
            return work()
        nothing = 0 * sum(weight.flatten()[0] for weight in vision)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + nothing):
            return work()

    def score(self, rollouts: Rollouts, signals: Sequence[str | Reduction] = ()) -> Scores:
        """Score the sampled ids in one forward, under the distribution that they were sampled from."""
        names = [each if isinstance(each, str) else each.name for each in signals]
        found = self(lambda: self._score(rollouts, signals))
        return Scores(found[LOGP], {name: found[name] for name in names})

    def _score(self, rollouts: Rollouts, signals: Sequence[str | Reduction]) -> dict[str, Float[Tensor, "batch token"]]:
        reductions = [Reduction(ENTROPY, lambda logp, _: entropy(logp))] * (ENTROPY in signals)
        reductions += [each for each in signals if isinstance(each, Reduction)]

        def reduce(states: Tensor, tokens: Tensor, may_end: Tensor, places: Tensor) -> Float[Tensor, "token value"]:
            if rollouts.sampling.recorded:
                logp = self.path.project(states).log_softmax(dim=1, dtype=torch.float32)
            else:
                logp = self.distribution(states, may_end, rollouts.sampling.temperature)
            chosen = logp.gather(1, tokens[:, None])
            return torch.cat([chosen, *(each.reduce(logp, places)[:, None] for each in reductions)], dim=1)

        mask = rollouts.completion_mask
        tokens, may_end = rollouts.completion_ids[mask], may_end_at(rollouts)  # these sync, so go first
        states, similarity = self.states(rollouts, SIMILARITY in signals)
        values = in_chunks(reduce, states, tokens, may_end, torch.arange(len(tokens), device=tokens.device))
        found = dict(zip([LOGP, *(each.name for each in reductions)], values.unbind(1), strict=True))
        if similarity is not None:
            found[SIMILARITY] = similarity
        return {name: each.new_zeros(mask.shape).masked_scatter(mask, each) for name, each in found.items()}

    def states(
        self, rollouts: Rollouts, similarity: bool = False
    ) -> tuple[Float[Tensor, "completion_token width"], Float[Tensor, "completion_token"] | None]:
        """What the path gives for each token, in the order of ``completion_mask.nonzero()``."""
        groups = rollouts.groups()
        states, measured = self.path.states(groups_of(rollouts, groups), similarity)
        order = [row for rows in groups.values() for row in rows]
        if order == sorted(order):
            return states, measured
        lengths = rollouts.lengths.tolist()
        back = upload(
            torch.tensor([row for row in order for _ in range(lengths[row])]).argsort(stable=True), self.device
        )
        return states[back], None if measured is None else measured[back]

    def distribution(
        self, states: Float[Tensor, "token width"], may_end: Bool[Tensor, "token"], temperature: float
    ) -> Float[Tensor, "token vocabulary"]:
        """The log-probs that these states predict."""
        logits = self.path.project(states)
        return self.vocabulary(logits, may_end, temperature, overwrite=logits is not states)

    @torch.no_grad()
    def measure(self, rollouts: Rollouts, signals: Sequence[str] = ()) -> Scores:
        """Score any number of completions without gradients, a micro-batch at a time."""
        blank = torch.zeros_like(rollouts.completion_ids, dtype=torch.float32)
        scores = Scores(blank, {name: blank.clone() for name in signals})
        for rows in self.micro_batches(rollouts):
            part = self.score(rollouts.select(rows), signals)
            scores.logp[rows] = part.logp
            for name, values in part.signals.items():
                scores.signals[name][rows] = values
        return scores

    @torch.no_grad()
    def divergence(self, rollouts: Rollouts, altered: Rollouts) -> Float[Tensor, "batch token"]:
        """At each token, the KL divergence from its distribution to the one it has after the altered prompt."""

        def reduce(states: Tensor, others: Tensor, may_end: Tensor) -> Float[Tensor, "token"]:
            p, q = (self.distribution(x, may_end, rollouts.sampling.temperature) for x in (states, others))
            return (p.exp() * (p - q)).sum(dim=1).clamp(min=0)

        self._set_mode()
        divergence = torch.zeros_like(rollouts.completion_ids, dtype=torch.float32)
        for rows in self.micro_batches(altered):
            own = rollouts.select(rows)
            values = in_chunks(reduce, self.states(own)[0], self.states(altered.select(rows))[0], may_end_at(own))
            divergence[rows] = divergence[rows].masked_scatter(own.completion_mask, values)
        return divergence

    def decoder(
        self, prompts: Sequence[Prompt], sampling: Sampling, similarity: bool, compiled: bool = False
    ) -> Decoder:
        """Prefill the prompts for a sampler. The plain path takes one prompt at a time."""
        self._set_mode()
        return self.path.decoder(prompts, sampling.group_size, sampling.max_new_tokens, similarity, compiled)

    def episode_decoder(self, prompts: Sequence[Prompt], sampling: Sampling, compiled: bool) -> EpisodeDecoder:
        """The same for episodes, on the packed path."""
        assert isinstance(self.path, SharedPrefixPath)
        self._set_mode()
        return EpisodeDecoder(self.path, prompts, sampling.group_size, sampling.max_new_tokens, compiled)

    def stem_cache(self, prompts: Sequence[Prompt], stems: Sequence[Stem]) -> StemCache:
        """Prefill what branches share, on the packed path."""
        assert isinstance(self.path, SharedPrefixPath)
        self._set_mode()
        return StemCache(self.path, prompts, stems)

    def forget_features(self, everything: bool = False) -> None:
        """Drop this step's cached vision features, or all of them."""
        if self.vision_encoder:
            self.vision_encoder.forget(everything)

    def _choose_attention(self) -> None:
        self.kernels.log_once(f"Path: {self.path_name}, since {self._path_reason}.")
        if not isinstance(self.path, LanguageModelPath):
            return
        dtype, varlen = self.compute_dtype, False
        if is_accelerator(self.device):
            error = partial(attention_error, self.model.config, self.device, dtype)
            varlen = self.kernels.allow("varlen_attention", dtype, error, TOLERANCE[dtype])
        self.path.use_varlen(varlen)
        if self.path.shares_prefix:
            kernel = kernel_name(dtype) if varlen else "SDPA for each segment"
            self.kernels.log_once(f"Attention: packed rows, by {kernel}.")

    def _set_mode(self) -> None:
        self._choose_attention()
        # Dropout would make the passes disagree, so all run in eval mode. transformers checkpoints a layer only
        # while it is training, so that flag is set on the layers themselves and on none of their parts.
        self.model.eval()
        if self.options.gradient_checkpointing and torch.is_grad_enabled():
            for module in self.model.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    module.training = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Lightning's bf16-true casts buffers too, and rounded rotary frequencies put distant tokens in the wrong place.
        exact = {name: buffer for name, buffer in self.named_buffers() if name.endswith(_EXACT_BUFFERS)}
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            if buffer.is_meta:
                continue
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, buffer.to(self.get_buffer(name).device))
        return self


def may_end_at(rollouts: Rollouts) -> Bool[Tensor, "completion_token"]:
    """Where an EOS token is allowed."""
    return rollouts.completion_mask.nonzero()[:, 1] >= rollouts.sampling.min_new_tokens
