"""Similarity of meaning, by a sentence embedding model."""

from collections.abc import Sequence
from typing import Any, Literal

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import free_text, references
from mmrl.utils.errors import ConfigError, brief, require

_BATCH = 32


class EmbeddingSimilarity(Reward):
    """The cosine between the embeddings of the answer and the reference, or 0 if it is negative or there is no answer.

    Args:
        model_name: A text encoder: a Hugging Face Hub id, or a folder. Text beyond its context is truncated.
        pooling: How that model turns its tokens into one vector: their ``mean``, or the first (``cls``).
        device: Where it runs. ``cuda`` is each rank's own GPU.
        weight: As for every reward.
        name: As for every reward.
    """

    judges_answer = False
    scores_tokens = False
    _scores_each_alone = True

    def __init__(
        self,
        model_name: str = "sentence-transformers/all-MiniLM-L6-v2",
        pooling: Literal["mean", "cls"] = "mean",
        device: str = "cpu",
        weight: float = 1.0,
        name: str | None = None,
    ) -> None:
        # Imported here, since every reward subprocess imports this file.
        import torch
        from transformers import AutoModel, AutoTokenizer

        super().__init__(weight, name)
        require(pooling in ("mean", "cls"), f"pooling must be mean or cls, got {pooling!r}.")
        self.pooling = pooling
        try:
            self.device = torch.device(device)
            self.tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="right")
            with torch.random.fork_rng(devices=[]):  # the run's random numbers must not depend on this reward
                self.model = AutoModel.from_pretrained(model_name, dtype=torch.float32, use_kernels=False).eval()
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Cannot load the encoder {model_name!r}: {brief(error)}. "
                f"Check the model_name and device of {self.name!r}."
            ) from error
        self.max_tokens = min(
            self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 512)
        )

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        pairs = [(free_text(each), references(each.sample, whole=True)) for each in completions]
        distinct = {text for answer, expected in pairs if answer and expected for text in (answer, *expected)}
        texts = sorted(distinct, key=lambda text: (len(text), text))
        vectors: dict[str, Any] = {}
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            vectors.update(zip(batch, self._embed(batch), strict=True))

        def similarity(answer: str, reference: str) -> float:
            return min(1.0, max(0.0, float(vectors[answer] @ vectors[reference]))) if answer else 0.0

        return [max((similarity(answer, each) for each in expected), default=None) for answer, expected in pairs]

    def _embed(self, texts: list[str]) -> Any:
        """A unit vector for each text, as an array."""
        import torch

        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        with torch.inference_mode(False):  # weights that move during validation must still work in training
            self.model.to(self.device)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            hidden = self.model(**inputs.to(self.device)).last_hidden_state
            pooled = hidden[:, 0] if self.pooling == "cls" else (hidden * inputs.attention_mask[..., None]).sum(dim=1)
            return torch.nn.functional.normalize(pooled, dim=-1).cpu().numpy()
