"""``mmrl compare``: mean curves, scores with intervals, and paired differences of runs, grouped over their seeds."""

import argparse
import sys
from pathlib import Path

from mmrl.comparison.evaluations import METRICS
from mmrl.comparison.forms import FORMS, as_json, as_markdown
from mmrl.comparison.results import compare
from mmrl.pages.writing import write_whole
from mmrl.utils.errors import MMRLError, brief, require


def run(words: list[str]) -> None:
    """Parse the rest of the command line, print the table, and write the files."""
    parser = argparse.ArgumentParser("mmrl compare", description=__doc__.partition(": ")[2], allow_abbrev=False)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_OR_FOLDER", help="run folders, or folders of them")
    parser.add_argument("--baseline", metavar="NAME_OR_FOLDER", help="what differences are from; default: the first")
    parser.add_argument("--metric", choices=METRICS, default="pass@1", help="reward keeps partial credit")
    parser.add_argument(
        "--out",
        type=Path,
        action="append",
        metavar="FILE",
        help=f"a file to write, which ends in {', '.join(FORMS)}; may be repeated; default: comparison.html",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and write only what --out names")
    args = parser.parse_intermixed_args(words)
    outs = args.out or ([] if args.json else [Path("comparison.html")])
    for out in outs:
        require(out.suffix.lower() in FORMS, f"--out {out} must end in one of {', '.join(FORMS)}.")
    results = compare(args.runs, args.baseline, args.metric)
    print((as_json if args.json else as_markdown)(results), end="", flush=True)
    for out in outs:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            write_whole(out, FORMS[out.suffix.lower()](results))
        except OSError as error:
            raise MMRLError(f"Cannot write {out} ({brief(error)}). Give another --out.") from error
        print(f"Wrote {out}", file=sys.stderr)
