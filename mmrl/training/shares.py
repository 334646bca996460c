"""Which completions of a rollout this rank runs. They need not be those that it sampled."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.policy.paths.packing import padded_batches
from mmrl.policy.policy import Policy
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.scaling.balance import Work, balance
from mmrl.scaling.ranks import Ranks
from mmrl.utils.tally import Tally


def own_share(
    rollouts: Rollouts, wanted: Bool[Tensor, "batch"], policy: Policy, ranks: Ranks, whole_groups: bool = False
) -> tuple[Rollouts, list[list[int]]]:
    """The joined rollouts with the pixels that this rank needs, and the rows of each of its micro-batches.

    Every wanted row goes to one rank. All ranks get equally many micro-batches, of which some may be empty.
    """
    # A user's rule may come out differently on each rank, and all must make the same plan.
    rows = torch.stack(ranks.gather(wanted.cpu())).any(dim=0).nonzero()[:, 0].tolist()
    if ranks.count == 1:
        return rollouts, [
            [rows[place] for place in batch] for batch in policy.micro_batches(rollouts.select(rows), whole_groups)
        ]
    group, lengths = rollouts.group.tolist(), rollouts.read_lengths()
    work: dict[int, Work] = {}
    for row in rows:
        prompt = rollouts.prompts[group[row]]
        once, each = (len(prompt), 0) if policy.path.shares_prefix else (0, len(prompt))
        work.setdefault(group[row], Work(ranks.holder(prompt), once, {})).completions[row] = each + lengths[row]
    budget = policy.token_budget(rollouts.prompts)
    members = {index: list(each.completions) for index, each in work.items()}
    if whole_groups:  # its first row stands for the group
        for index, whole in work.items():
            tokens = policy.tokens_of(rollouts.prompts[index], [lengths[row] for row in members[index]])
            whole.shared, whole.completions = 0, {members[index][0]: tokens}
    plan = balance(list(work.values()), ranks.count, budget)
    if whole_groups:
        plan = [[[row for first in batch for row in members[group[first]]] for batch in own] for own in plan]
    elif policy.path_name == "padded":  # padding counts too, so each rank's rows are grouped again by their width
        widths = {row: width for each in work.values() for row, width in each.completions.items()}
        plan = [padded_batches({row: widths[row] for rows in own for row in rows}, budget) for own in plan]
    batches = plan[ranks.rank] + [[] for _ in range(max(map(len, plan)) - len(plan[ranks.rank]))]
    return ranks.with_pixels(rollouts, {group[row] for batch in batches for row in batch}), batches


def measure_share(
    logp: Float[Tensor, "batch token"], rollouts: Rollouts, wanted: Bool[Tensor, "batch"], model: Policy, ranks: Ranks
) -> list[int]:
    """Write the model's log-probs into ``logp``, for this rank's share of the wanted rows. Returns those."""
    share, batches = own_share(rollouts, wanted, model, ranks)
    with ranks.together():
        for rows in filter(None, batches):
            logp[rows] = model.measure(share.select(rows)).logp
    return [row for rows in batches for row in rows]


def filler_of(update: Rollouts, policy: Policy, rows: int) -> Rollouts:
    """One token after a short prompt, for a rank that must run in lockstep with the others."""
    sample = Sample([{"role": "user", "content": [{"type": "text", "text": "."}]}])
    filler = update.select([int(update.lengths.argmax())] * rows)
    filler.completion_mask[:, 1:] = filler.loss_mask[:, 1:] = False
    prompts = [policy.adapter.prepare(sample, [])]
    return replace(filler, prompts=prompts, group=torch.zeros_like(filler.group), inserts=[], _tally=Tally())
