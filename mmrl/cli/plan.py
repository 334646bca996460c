"""``mmrl plan``: what a step would take on each GPU, and whether that fits."""

import json
import math
import re
import sys
from argparse import ArgumentError, Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from typing import TYPE_CHECKING

from mmrl.cli.help import parser_of
from mmrl.utils.errors import ConfigError, require

if TYPE_CHECKING:
    from mmrl.planning.plan import Plan

_EXAMPLES = """\
examples:
  mmrl plan --config geometry3k
  mmrl plan --config run.yaml --trainer.devices 4 --gpu_gib 40
  mmrl plan --config run.yaml --media_size 600x450 --answer_tokens 400 --json

It takes every option of `mmrl fit`, and reads only the model's config.json and processor."""
_COLUMNS = {
    "peak_gib": ("peak GiB", ",.1f"),
    "tflop": ("TFLOP", ",.1f"),
    "device_ops": ("device ops", ","),
    "host_syncs": ("host syncs", ","),
    "sent_gb": ("sent GB", ",.1f"),
}


def run(words: list[str]) -> None:
    """Plan the run that a command line describes, and print the plan."""
    args, of_run = _parse(words)
    require(0 < args.gpu_gib < math.inf, f"--gpu_gib must be above 0, got {args.gpu_gib}.")
    workload = import_module("mmrl.planning.workload").Workload(
        _size(args.media_size), args.text_tokens, args.answer_tokens
    )
    try:
        with redirect_stdout(sys.stderr):  # so that a user's own prints cannot spoil the JSON
            plan = import_module("mmrl.cli.planner").PlannerCLI(of_run).plan(workload, args.gpu_gib)
    except ArgumentError as error:
        raise ConfigError(import_module("mmrl.cli.messages").one_line(str(error))) from error
    print("\n".join(_lines(plan, args.gpu_gib)), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(plan.as_json()))


def _parse(words: list[str]) -> tuple[Namespace, list[str]]:
    parser = parser_of("plan", _EXAMPLES, "--config FILE_OR_RECIPE [options of fit] [options]")
    add = parser.add_argument
    add("--gpu_gib", type=float, default=80, metavar="N", help="the memory of each GPU (default: 80)")
    add("--media_size", default="1920x1080", metavar="WxH", help="of images or frames, or none (default: 1920x1080)")
    add("--text_tokens", type=int, default=128, metavar="N", help="of a prompt, beside its media (default: 128)")
    add("--answer_tokens", type=int, metavar="N", help="of each completion (default: --model.max_new_tokens)")
    add("--json", action="store_true", help='print {"fits": ..., "peak_gib": ..., "phases": {NAME: {...}}}')
    return parser.parse_known_args(words)


def _size(given: str) -> tuple[int, int] | None:
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", given)
    require(
        bool(sides) or given == "none", f"--media_size must be like 600x450, or none for text alone; got {given!r}."
    )
    return (int(sides[1]), int(sides[2])) if sides else None


def _lines(plan: "Plan", gpu_gib: float) -> Iterator[str]:
    figures = plan.as_json()
    device = "GPU" if plan.device.is_gpu else "CPU process"
    yield f"One step, on each {device}: {plan.assumed}.\n"
    yield f"{'phase':<12}" + "".join(f"{title:>13}" for title, _ in _COLUMNS.values())
    for name, phase in figures["phases"].items():
        yield f"{name:<12}" + "".join(f"{phase[key]:>13{form}}" for key, (_, form) in _COLUMNS.items())
    yield "\nNot run:"
    yield from (f"  {line}" for line in plan.not_run)
    yield (
        f"\nIt {'fits' if figures['fits'] else 'does not fit'}: the peak is {figures['peak_gib']:,.1f} GiB, and "
        f"tensors may take {plan.device.for_tensors / 2**30:,.1f} of a {device}'s {gpu_gib:g}."
    )
    yield from (f"  {line}" for line in plan.advice)
