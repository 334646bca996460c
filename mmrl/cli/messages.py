"""Reduces jsonargparse's errors, which list every type that it tried, to one line."""

import inspect
import re
import sys
from collections.abc import Iterator

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.optim import Optimizer

from mmrl.utils.errors import suggestion

_NOISE = re.compile(r"Does not validate|Subtypes:|Errors:|Given value|Parser key|Expected a (path but|<class 'None)")
_UNKNOWN_OPTION = re.compile(
    r"Option '(.+?)' is not accepted|not accept option '(.+?)'|unrecognized arguments: -*([^\s=]+)"
)
_METHOD_OPTIONS = (
    "A method's options follow its class, as in --model.method TeacherDivergence --model.method.top_k 32. "
    "`--model.method.help CLASS` lists them."
)
_ROOTS = {"model": LightningModule, "data": LightningDataModule, "trainer": Trainer}


def one_line(report: str) -> str:
    """The cause and the fix."""
    keys = [key.removeprefix("init_args.") for key in re.findall(r'Parser key "(.+?)"', report)]
    if unknown := _UNKNOWN_OPTION.search(report):
        option = ".".join([*keys, next(name for name in unknown.groups() if name)])
        if option.startswith("model.method."):
            return f"There is no option {option} here. {_METHOD_OPTIONS}"
        return f"There is no option {option}.{_nearest_option(option)} `mmrl fit --help` shows how to list them."
    if unknown := re.search(r"Expected a dot import path string: (.+)", report):
        if keys == ["model", "method"] and unknown[1] in ("sampled", "forward_kl", "reverse_kl", "jsd"):
            return f"--model.method {unknown[1]} takes no options. {_METHOD_OPTIONS}"
        near = suggestion(unknown[1], (cls.__name__ for cls in _classes()))
        return f"{'.'.join(keys)}: there is no class {unknown[1]}.{near} Give a class of your own as module.Class."
    if missing := re.search(r"arguments are required: (.+)", report):
        option = ".".join([*keys, missing[1]])
        return f"--{option} is not set. Give it, or a --config that does, such as quickstart."
    lines = (line.strip().removeprefix("- ") for line in report.splitlines())
    causes = " ".join(dict.fromkeys(line for line in lines if line and not _NOISE.match(line)))
    causes = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", causes).replace("typing.Literal", "")
    return f"{'.'.join(keys)}: {causes[:400]}" if keys else causes[:400]


def _classes() -> Iterator[type]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "mmrl" or name == "torch.optim":
            exported = (getattr(module, export) for export in getattr(module, "__all__", ()))
            yield from (cls for cls in exported if isinstance(cls, type))
    yield Trainer


def _parameters(cls: type) -> set[str]:
    constructors = (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base))
    return {name for init in constructors for name in inspect.signature(init).parameters} - {"self", "args", "kwargs"}


def _nearest_option(option: str) -> str:
    owner, _, name = option.rpartition(".")
    classes = list(_classes())
    if "." in owner:  # an option of a part, such as a reward
        owners = {owner: [cls for cls in classes if issubclass(cls, Optimizer) == owner.endswith("optimizer")]}
    else:
        roots = sorted(_ROOTS, key=lambda root: root != owner)
        owners = {root: [cls for cls in classes if issubclass(cls, _ROOTS[root])] for root in roots}
    known = {root: {name for cls in each for name in _parameters(cls)} for root, each in owners.items()}
    elsewhere = [suggestion(name, [name], f"{root}.") for root in known if root != owner and name in known[root]]
    nearby = [suggestion(name, names - {name}, f"{root}.") for root, names in known.items()]
    return next(filter(None, [*elsewhere, *nearby]), "")
