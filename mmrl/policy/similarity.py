"""The cosine similarity of a completion token's hidden states to the vision tokens'."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mmrl.utils.devices import upload


class SimilarityMeter:
    """The mean cosine between each completion token and its prompt's vision tokens, over all layers.

    The mean of the cosines is one dot product with the mean unit vision vector. So a layer leaves one vector per
    prompt, and its hidden states need not be kept. That vector also serves the decode steps, which have completion
    tokens alone, as decoding does. A prompt without vision tokens gives 0.
    """

    def __init__(self, prompts: int) -> None:
        self.prompts = prompts
        self.centres: list[Float[Tensor, "prompt dim"]] = []

    def start(
        self,
        vision_of: Int[Tensor, "token"],
        completion_of: Int[Tensor, "token"],
        device: torch.device,
        parents: Sequence[int | None] = (),
    ) -> None:
        """Begin a pass. For each token, on the CPU: the prompt whose vision or completion token it is, or -1.

        An observation counts as a prompt that has a parent. The tokens after it have seen its ancestors' media too.
        """
        vision, completions = (vision_of >= 0).nonzero()[:, 0], (completion_of >= 0).nonzero()[:, 0]
        owner = vision_of[vision]
        self.vision, self.vision_owner = upload(vision, device), upload(owner, device)
        self.completions, self.answer_owner = upload(completions, device), upload(completion_of[completions], device)
        self.vision_share = 1 / upload(owner.bincount()[owner, None], device).float()
        self.total = torch.zeros_like(self.completions, dtype=torch.float32)
        self.depth = 0
        self.shares: Float[Tensor, "prompt ancestor"] | None = None
        if any(parent is not None for parent in parents):
            seen = owner.bincount(minlength=self.prompts).diag().float()
            for index, parent in enumerate(parents):
                seen[index] += 0 if parent is None else seen[parent]
            self.shares = upload(seen / seen.sum(dim=1, keepdim=True).clamp(min=1), device)

    @torch.no_grad()
    def observe(self, hidden: Float[Tensor, "*token dim"]) -> None:
        """Take in the next layer's hidden states."""
        hidden = hidden.flatten(0, -2)
        if self.depth == len(self.centres):
            self.centres.append(hidden.new_zeros(self.prompts, hidden.shape[1], dtype=torch.float32))
        centre = self.centres[self.depth]
        if len(self.vision):
            centre.index_add_(0, self.vision_owner, normalize(hidden[self.vision].float()) * self.vision_share)
        if self.shares is not None:
            with torch.autocast(hidden.device.type, enabled=False):
                centre = self.shares @ centre
        self.total += (normalize(hidden[self.completions].float()) * centre[self.answer_owner]).sum(dim=1)
        self.depth += 1

    def result(self) -> Float[Tensor, "completion_token"]:
        """The similarity of each completion token in the pass."""
        return self.total / self.depth

    def of_step(
        self, layers: Sequence[Float[Tensor, "row 1 dim"]], completion_of: Int[Tensor, "row"]
    ) -> Float[Tensor, "row"]:
        """The similarity in a decode step. Layers are stacked, since kernel launches would dominate."""
        hidden = normalize(torch.stack(list(layers)).flatten(1, 2).float(), dim=2)
        return (hidden * torch.stack(self.centres)[:, completion_of]).sum(dim=2).mean(dim=0)
