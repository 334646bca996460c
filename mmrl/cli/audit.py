"""``mmrl audit``: which tokens changed the chance of a right answer, and which credit rules find them."""

import json
import re
import signal
import sys
from argparse import ArgumentError, Namespace
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from mmrl.cli.help import parser_of, reject_unknown
from mmrl.utils.errors import ConfigError, at_least_one, require, suggestion

_EXAMPLES = """\
examples:
  mmrl audit --config quickstart
  mmrl audit --config run.yaml --model.model_name runs/version_0/checkpoints/last.ckpt --out trained
  mmrl audit --config run.yaml --credit PEPOCredit '{class_path: VPPOCredit, init_args: {exact_kl: true}}' --json

It takes the options of `mmrl fit`, and runs on one device. The same command resumes an audit that was stopped."""
_COUNTS = {
    "records": (32, "training records that get a group of completions"),
    "completions": (4, "completions of a group that are branched"),
    "branches": (16, "continuations at each token"),
    "budget": (1_000_000, "sampled tokens, after which nothing further is begun"),
}


def run(words: list[str]) -> None:
    """Audit the model of a config, and print the rules' scores."""
    args, of_run = _parse(words)
    counts = {name: getattr(args, name) for name in _COUNTS}
    at_least_one(**{f"--{name}": count for name, count in counts.items()})
    require(args.branches % 2 == 0, f"--branches must be even, to make two halves; got {args.branches}.")
    require(args.out is None or not args.out.is_file(), f"--out {args.out} is a file. Give the name of a folder.")
    try:
        with redirect_stdout(sys.stderr):  # so that a user's own prints cannot spoil the JSON
            cli = import_module("mmrl.cli.auditor").AuditorCLI(of_run)
            out = args.out or cli.default_folder()
            report = cli.audit(args.credit, out=out, **counts)
    except ArgumentError as error:
        raise ConfigError(import_module("mmrl.cli.messages").one_line(str(error))) from error
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from the last completion that was done.", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
    written = f"\nWrote {out / 'audit.html'} and {out / 'audit.json'}" * bool(report.records)
    print(report.as_text() + written, file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report.as_json()))


def _parse(words: list[str]) -> tuple[Namespace, list[str]]:
    parser = parser_of("audit", _EXAMPLES, "--config FILE_OR_RECIPE [options of fit] [options]")
    add = parser.add_argument
    add("--credit", nargs="+", action="extend", metavar="RULE", help="the rules to score (default: all that apply)")
    for name, (default, about) in _COUNTS.items():
        add(f"--{name}", type=int, default=default, metavar="N", help=f"{about} (default: {default})")
    add("--out", type=Path, metavar="DIR", help="the audit's folder (default: audit, where the run folders go)")
    add("--json", action="store_true", help="print what audit.json holds")
    args, of_run = parser.parse_known_args(words)
    misspelt = [word for word in of_run if re.match(r"--\w+(=|$)", word) and suggestion(word[2:], vars(args))]
    reject_unknown("audit", misspelt, vars(args), "")
    return args, of_run
