"""A real model cut down to three tokens, so that every completion and its chance can be listed."""

from itertools import product

import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from mmrl.credit import TokenCredit
from mmrl.records.rollouts import Sampling
from mmrl.rewards import Reward
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from tests.helpers import sample

TOKENS, LENGTH = (40, 41, 42), 5
SAMPLING = Sampling(4, 0.3, LENGTH, LENGTH)


def is_right(ids):
    """The last token counts only after some beginnings, and the first and third never."""
    return float(ids[1] != 40 and (ids[3] != 41 or ids[4] == 42))


class Right(Reward):
    def score(self, completion):
        return is_right(completion.ids)


def toy_module(model, **options):
    lengths = {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
    module = GRPO(model, **{"rewards": [Right()], "group_size": 4, "temperature": 0.3, **lengths, **options})
    module.configure_model()
    size = module.policy.model.get_output_embeddings().out_features
    module.policy.vocabulary.banned_ids = torch.tensor([token for token in range(size) if token not in TOKENS])
    return module


def toy_data(count):
    return ImageDataModule([sample(f"{number}?") for number in range(count)], batch_size=1, num_workers=0)


class Exact:
    """The value of any prefix, from the chances of all 243 completions under the training pass."""

    def __init__(self, policy):
        self.policy = policy
        self.ids = torch.tensor(list(product(TOKENS, repeat=LENGTH)))
        self.rewards = torch.tensor([is_right(row) for row in self.ids.tolist()], dtype=torch.float64)
        self.chances = {}

    def __deepcopy__(self, _):
        return self

    def values(self, prompt, ids):
        if prompt.sample.id not in self.chances:
            # The last token is not fed, so 81 rows give every distribution.
            rows = [Turn(row, [0.0] * LENGTH) for row in self.ids[::3].tolist()]
            heads = rollouts_of(self.policy, [prompt], SAMPLING, rows, group=torch.zeros(len(rows), dtype=torch.long))
            with torch.no_grad():
                states = self.policy.states(heads)[0]
                logp = self.policy.distribution(states, torch.tensor([False]), SAMPLING.temperature)
            logp = logp.view(len(rows), LENGTH, -1).repeat_interleave(3, dim=0).gather(2, self.ids[:, :, None])
            self.chances[prompt.sample.id] = logp.double().sum(dim=(1, 2)).exp()
        chances = self.chances[prompt.sample.id]
        assert abs(chances.sum() - 1) < 1e-4
        weights = torch.stack(
            [chances * (self.ids[:, :n] == torch.tensor(ids[:n])).all(dim=1) for n in range(LENGTH + 1)]
        )
        return weights @ self.rewards / weights.sum(dim=1)


class TrueCredit(TokenCredit):
    def __init__(self, exact, sign=1):
        self.exact, self.sign = exact, sign

    def __call__(self, rollouts):
        values = [self.exact.values(rollouts.prompts[0], ids) for ids in rollouts.completion_ids.tolist()]
        return self.sign * torch.stack(values).diff().float()
