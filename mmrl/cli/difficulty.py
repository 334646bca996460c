"""``mmrl difficulty``: each record's semantic entropy and pass rate, from a ``predict`` run."""

import json
import warnings
from statistics import fmean
from typing import Any

from mmrl.cli.help import parser_of, reject_unknown
from mmrl.cli.predictions import add_paths, open_run
from mmrl.utils.errors import MMRLError, brief, require
from mmrl.utils.files import atomic_write

_SAMPLING = "--model.val_samples 8 --model.val_temperature 1"
_EXAMPLE = f"""\
example:
  mmrl predict --config run.yaml --data.predict train.jsonl {_SAMPLING}
  mmrl difficulty runs/version_0 difficulty.jsonl
  mmrl fit --config run.yaml --data.curriculum.file difficulty.jsonl"""


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and write the file."""
    parser = parser_of("difficulty", _EXAMPLE)
    add_paths(parser)
    args, unknown = parser.parse_known_args(words)
    reject_unknown("difficulty", unknown, (), "mmrl difficulty takes a run folder and a file, but also got {!r}.")
    module, data, predictions = open_run(args.run, args.out)
    require(
        min((len(each["completions"]) for each in predictions), default=0) > 1,
        f"{args.run} needs several completions of each record to compare. Run `mmrl predict` with {_SAMPLING}.",
    )

    from mmrl.datamodules.difficulty import difficulty
    from mmrl.datamodules.predictions import scored

    lines: dict[str, dict[str, Any]] = {}
    for record in scored(module, data, predictions):
        require(
            record.id not in lines,
            f"{record.sample.where}: an earlier record has the same id, and scores go by id. Give each its own, or "
            "number them with --data.columns '{id: null}', in `mmrl predict` and in training.",
        )
        lines[record.id] = difficulty(record)
    try:
        with atomic_write(args.out) as path:
            path.write_text("".join(f"{json.dumps(line)}\n" for line in lines.values()))
    except OSError as error:
        raise MMRLError(f"Cannot write {args.out} ({brief(error)}). Choose another place.") from error
    print(f"Wrote {len(lines):,} records to {args.out}. {_summary(list(lines.values()))}")
    if missing := sum(len(own._read("predict")) for own in data._sets_of("predict")) - len(lines):
        warnings.warn(f"{missing:,} record(s) have no score: the run skipped them, or stopped early.", stacklevel=1)


def _summary(lines: list[dict[str, Any]]) -> str:
    entropy = fmean(line["semantic_entropy"] for line in lines)
    rates = [line["pass_rate"] for line in lines if line["pass_rate"] is not None]
    unanswered, completions = (sum(line[key] for line in lines) for key in ("unanswered", "completions"))
    passing = f"pass rate {fmean(rates):.2f}" if rates else "no reward judged an answer"
    return (
        f"Mean semantic entropy {entropy:.2f}, {passing}. {unanswered:,} of {completions:,} completions gave no answer."
    )
