"""The routers of any mixture of experts in transformers: finds them, reads their choices and overrides them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmrl.records.routes import Choices
from mmrl.utils.errors import require

# Gets a router's number, its logits and the experts that it chose.
Reader = Callable[[int, Float[Tensor, "token expert"], Int[Tensor, "token choice"]], None]


@dataclass
class Router:
    """A module that sends each token to some experts.

    Attributes:
        module: The module.
        logits_at: Where the logits are in its output.
        layer: The number of its decoder layer.
        experts: How many it chooses among.
        choices: How many it chooses, if it or the config says.
    """

    module: nn.Module
    logits_at: int
    layer: int
    experts: int
    choices: int | None


def has_experts(config: Any) -> bool:
    """Whether the language model's config counts any experts. For checks before the weights are loaded."""

    def counts(settings: dict[str, Any]) -> bool:
        return any(counts(v) if isinstance(v, dict) else "experts" in str(k) and bool(v) for k, v in settings.items())

    return counts(config.get_text_config().to_dict())


def find_routers(model: Any) -> list[Router]:
    """The language model's modules whose output transformers gives as ``router_logits``. A dense model has none."""
    decoder = model.get_decoder()
    recorders = (getattr(module, "_can_record_outputs", None) or {} for module in decoder.modules())
    declared: Any = next((each["router_logits"] for each in recorders if "router_logits" in each), [])
    found = []
    for recorder in declared if isinstance(declared, list) else [declared]:
        kind: Any = getattr(recorder, "target_class", recorder)
        place = getattr(recorder, "layer_name", None) or ""
        for name, module in decoder.named_modules():
            if isinstance(kind, type) and issubclass(type(module), kind) and place in f".{name}":
                layer = next((int(part) for part in name.split(".") if part.isdigit()), 0)
                widths = [len(w) for key, w in module.named_parameters() if w.ndim == 2 and "lora_" not in key]
                experts = getattr(module, "num_experts", None) or (widths or [0])[-1]
                choices = getattr(module, "top_k", None) or getattr(decoder.config, "num_experts_per_tok", None)
                found.append(Router(module, getattr(recorder, "index", 1), layer, experts, choices))
    return found


@contextmanager
def reading(routers: list[Router], reader: Reader) -> Iterator[None]:
    """Within this, the reader sees each call of a router."""

    def read(number: int, _: nn.Module, __: Any, output: Any) -> None:
        router = routers[number]
        logits = output[router.logits_at] if isinstance(output, tuple) else output
        given = [each for each in output if isinstance(each, Tensor)] if isinstance(output, tuple) else []
        chosen = next((each for each in given if each.ndim > 1 and each.dtype in (torch.int32, torch.int64)), None)
        if chosen is None and router.choices:  # Llama 4's keeps them to itself
            chosen = logits.detach().topk(router.choices).indices
        if chosen is not None:
            reader(number, logits.flatten(0, -2), chosen.flatten(0, -2).long())

    with ExitStack() as hooks:
        for number, router in enumerate(routers):
            hooks.enter_context(router.module.register_forward_hook(partial(read, number)))
        yield


@contextmanager
def forcing(routers: list[Router], choices: Choices, known: Bool[Tensor, "token"]) -> Iterator[None]:
    """Within this, the known tokens go to these experts. Their weights are the router's own, with their gradient."""
    with ExitStack() as hooks:
        for number, router in enumerate(routers):
            mode = _ForcedTopK(choices[:, number], known, router.experts)
            hooks.enter_context(router.module.register_forward_pre_hook(mode.enter))
            hooks.enter_context(router.module.register_forward_hook(mode.leave, prepend=True, always_call=True))
        yield


class _ForcedTopK(TorchFunctionMode):
    """Gives a router's ``topk`` its result. Families differ in all that comes before and after, which thus stays."""

    def __init__(self, choices: Tensor, known: Bool[Tensor, "token"], experts: int) -> None:
        super().__init__()
        self.choices = choices
        self.known = known[:, None]
        self.experts = experts
        self.forced = False

    def enter(self, *_: Any) -> None:
        self.__enter__()

    def leave(self, router: nn.Module, _: Any, output: Any) -> None:
        self.__exit__(None, None, None)
        require(
            self.forced or output is None,
            f"{type(router).__name__} does not choose experts by one top-k for each token, so its routing cannot be "
            "replayed. Set --model.sampler.replay_routing false.",
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.topk, Tensor.topk) or args[0].ndim != 2 or len(args[0]) < len(self.choices):
            return func(*args, **kwargs)
        scores, choices, count = args[0], self.choices.long(), len(self.choices)
        ranked, width = scores.detach(), scores.shape[1]
        if width < self.experts and self.experts % width == 0:  # it first chooses groups of experts
            ranked = ranked.clone()
            groups = ranked[:count].scatter(1, choices // (self.experts // width), torch.inf)
            ranked[:count] = groups.where(self.known, ranked[:count])
        chosen = func(ranked, *args[1:], **kwargs).indices
        if width == self.experts and chosen.shape[1] == choices.shape[1]:
            chosen[:count] = choices.where(self.known, chosen[:count])
            self.forced = True
        return torch.return_types.topk((scores.gather(1, chosen), chosen))
