"""The signals that can be asked for by name."""

from collections.abc import Iterable, Sequence

from jaxtyping import Float
from torch import Tensor

from mmrl.policy.policy import PASS_SIGNALS, SIMILARITY
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal
from mmrl.signals.counterfactual import ViewKL, ViewLogp
from mmrl.signals.observation import ToolDependence
from mmrl.signals.teacher import TeacherLogp
from mmrl.signals.views import BlackenedPatches, HiddenVision, ShuffledFrames
from mmrl.utils.errors import ConfigError, require, suggestion


class PassSignal(Signal):
    """A measure that any forward pass can take. The native sampler does, so this seldom has to run."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.needs_media = name == SIMILARITY

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        return models.policy.measure(rollouts, [self.name]).signals[self.name]


class ReferenceLogp(Signal):
    """Each token's log-prob under the reference model."""

    name = "ref_logp"
    needs_reference = True

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        return models.policy.measure(rollouts).logp


_VIEWS = (HiddenVision(), BlackenedPatches(), ShuffledFrames())
BY_NAME: dict[str, Signal] = {
    signal.name: signal
    for signal in (
        *map(PassSignal, PASS_SIGNALS),
        ReferenceLogp(),
        TeacherLogp(),
        ToolDependence(),
        *map(ViewLogp, _VIEWS),
        *map(ViewKL, _VIEWS),
    )
}


def resolve(needs: Iterable[str | Signal]) -> dict[str, Signal]:
    """One signal for each name, after those that it needs. Two objects that share a name must be the same measure."""
    needs = list(needs)
    given = {need.name: need for need in needs if isinstance(need, Signal)}
    signals: dict[str, Signal] = {}

    def add(need: str | Signal) -> None:
        signal = {**BY_NAME, **given}.get(need) if isinstance(need, str) else need
        if signal is None:
            raise ConfigError(
                f"There is no signal named {need!r}.{suggestion(str(need), BY_NAME)} "
                f"List one of {', '.join(BY_NAME)} in `needs`, or a Signal object of your own."
            )
        for earlier in signal.needs:
            add(earlier)
        first = signals.setdefault(signal.name, signal)
        require(
            type(first) is type(signal) and vars(first) == vars(signal),
            f"Two parts of the config need the signal {signal.name!r} with different settings. Make them agree.",
        )

    for need in needs:
        add(need)
    return signals


def resolve_live(needs: Sequence[str | Signal]) -> dict[str, Signal]:
    """The signals themselves, without those that they need."""
    names = {need if isinstance(need, str) else need.name for need in needs}
    require(SIMILARITY not in names, f"The signal {SIMILARITY!r} has no gradient. List it in `needs`, not in `live`.")
    return {name: signal for name, signal in resolve(needs).items() if name in names}


def measure(signals: Iterable[Signal], rollouts: Rollouts, models: Models) -> None:
    """Add the signals that the rollouts lack. Those that one pass can take share it."""
    missing = [signal for signal in signals if signal.name not in rollouts.signals]
    if shared := [signal.name for signal in missing if isinstance(signal, PassSignal)]:
        rollouts.signals |= models.policy.measure(rollouts, shared).signals
    for signal in missing:
        if signal.name not in rollouts.signals:  # one may have left others behind, from the same pass
            rollouts.signals[signal.name] = signal(rollouts, models)
