"""Lets ranks with different prompts share one engine that is spread over their GPUs."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from mmrl.samplers.vllm.base import Reply, Request
from mmrl.scaling.messages import decode, encode
from mmrl.scaling.ranks import OtherRankError, Ranks
from mmrl.utils.errors import brief


class TensorParallel:
    """Gives the engine the requests of all ranks in a tensor-parallel group, and each rank the replies to its own.

    Every rank of the group has a scheduler of its own, and they stay in step only if they get the same requests in the
    same order. Yet a rank may have no prompts, or ask twice. So a round is a pass in the sense of ``Ranks.serving``:
    a rank that is waiting for an exchange takes part in it, with no requests.

    Args:
        run: Takes requests through this rank's part of the engine.
        ranks: All the ranks of the run.
        group: Those that share the engine.
        device: Where the group's collectives take their tensors.
    """

    def __init__(
        self,
        run: Callable[[Iterable[Request]], list[Reply]],
        ranks: Ranks,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self.run = run
        self.ranks = ranks
        self.group = group
        self.device = device
        self._requests: list[Request] = []
        self._replies: list[Reply] = []

    def __call__(self, requests: Iterable[Request]) -> list[Reply]:
        self._requests = list(requests)
        self.ranks.announce_pass()
        return self._replies

    @torch.inference_mode(False)
    def start(self) -> None:
        """Run a round."""
        own, self._requests = self._requests, []
        try:
            requests = self._exchange(own)
            replies = self.run(request for theirs in requests for request in theirs)
        except Exception as error:
            # Other ranks may be blocked inside the engine, so ``together`` must not try to notify them.
            raise OtherRankError(
                f"vLLM failed on rank {self.ranks.rank} ({brief(error)}). If it ran out of memory, lower "
                "--model.sampler.gpu_memory_utilization."
            ) from error
        first = sum(map(len, requests[: self.group.rank()]))
        self._replies = replies[first : first + len(own)]

    def finish(self) -> None:
        """A round is over once it has started."""

    def _exchange(self, own: list[Request]) -> list[list[Request]]:
        """Each rank's requests. They pass through the device, where one rank's are held at a time."""
        message = encode(own)
        sizes = torch.empty(self.group.size(), dtype=torch.long, device=self.device)
        dist.all_gather(list(sizes.split(1)), sizes.new_tensor([len(message)]), self.group)
        requests = []
        for source, size in enumerate(sizes.tolist()):
            sends = source == self.group.rank()
            passing = message.to(self.device) if sends else message.new_empty(size, device=self.device)
            dist.broadcast(passing, group=self.group, group_src=source)
            requests.append(own if sends else decode(passing.cpu()))
        return requests
