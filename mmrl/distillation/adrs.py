"""ADRS, as its released recipe runs it."""

from jaxtyping import Float
from torch import Tensor

from mmrl.advantages import tied
from mmrl.credit import TokenCredit
from mmrl.credit.outcome import scored
from mmrl.credit.turns import unit_means
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import has_teacher
from mmrl.utils.errors import not_negative
from mmrl.utils.masked import pool_mean, pool_std


class ADRSCredit(TokenCredit):
    """Adds a small term for the tokens that a hinted teacher finds likelier than the rest of their turn.

    Checked against the authors' code. The abstract rests on a gate for each group, which that code then divides out,
    so it is not here. The authors' recipe applies the rule in steps 21 to 70 alone.

    Args:
        eta: The term's standard deviation within a group.
        clip: Its bound, which is less for a group whose rewards vary less than the median group's.
    """

    needs = ("teacher_logp",)
    traits: Traits = ("reads_reward",)

    def __init__(self, eta: float = 0.02, clip: float = 0.2) -> None:
        not_negative(eta=eta, clip=clip)
        self.eta = eta
        self.clip = clip

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        logp, turn, group = rollouts.signals["teacher_logp"], rollouts.turn, rollouts.group
        learning = scored(rollouts) & ~tied(rollouts.reward, group)
        mask, pool = has_teacher(rollouts) & learning[:, None], group[:, None]
        centred = logp - unit_means(logp, turn, rollouts)[0].gather(1, turn)
        z = centred / (unit_means(centred.square(), turn, rollouts)[0].sqrt().gather(1, turn) + 1e-8)
        term = self.eta * (z - pool_mean(z, mask, pool)) / (pool_std(z, mask, pool) + 1e-8)
        spread = pool_std(rollouts.reward, scored(rollouts), group)
        firsts = [rows[0] for rows in rollouts.groups().values()]
        median = spread.where(~tied(rollouts.reward, group), float("nan"))[firsts].nanmedian()
        bound = (self.clip * (spread / (median + 1e-6)).clamp(max=1))[:, None]
        return rollouts.token_advantage + term.clamp(-bound, bound).where(mask, 0)
