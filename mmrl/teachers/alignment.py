"""Makes sure that an id means the same to the teacher as to the policy."""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.adapters import Adapter
from mmrl.policy.vocabulary import BANNED_LOGIT, control_tokens
from mmrl.utils.errors import ConfigError


class Alignment:
    """Puts a teacher's logits in the policy's columns. It rejects a teacher that has another vocabulary.

    Attributes:
        ends: The policy's EOS id and the teacher's, which stand for each other.
    """

    def __init__(self, policy: Adapter, teacher: Adapter, name: str | None) -> None:
        ours, theirs = policy.tokenizer, teacher.tokenizer
        self.width = policy.config.get_text_config().vocab_size
        self.ends = (0, 0) if None in (ends := (ours.eos_token_id, theirs.eos_token_id)) else ends
        if name is None:
            return
        free = {*control_tokens(ours, policy.config), *(self.ends if self.ends[0] != self.ends[1] else ends[:1])}
        own, other = _tokens(ours), _tokens(theirs)
        if differing := sorted(
            index for index, token in own.items() if other.get(index) != token and index not in free
        ):
            first = differing[0]
            found = f"is {other[first]!r}" if first in other else "is unused"
            raise ConfigError(
                f"The teacher {name!r} has another vocabulary than the policy, so it cannot score its tokens: "
                f"{len(differing):,} ids differ. Id {first} is {own[first]!r} to the policy, and {found} to the "
                "teacher. Use a teacher with the same tokenizer, such as a larger model of the same family."
            )

    def __call__(self, logits: Float[Tensor, "token their_vocabulary"]) -> Float[Tensor, "token vocabulary"]:
        """Heads of one family are padded to different widths. Ids that the teacher lacks are impossible."""
        ours, theirs = self.ends
        if (lacking := self.width - logits.shape[1]) > 0:
            logits = pad(logits.float(), (0, lacking), value=BANNED_LOGIT)
        if ours != theirs:
            logits = logits.clone()
            logits[:, ours], logits[:, theirs] = logits[:, theirs].clone(), logits[:, ours].clone()
        return logits[:, : self.width]


def _tokens(tokenizer: Any) -> dict[int, str]:
    return {index: token for token, index in tokenizer.get_vocab().items()}
