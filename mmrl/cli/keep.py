"""``mmrl keep``: the correct completions of a ``predict`` run, as data for SFT."""

import argparse
import json

from mmrl.cli.predictions import add_paths, open_run
from mmrl.utils.errors import MMRLError, require
from mmrl.utils.files import atomic_write


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and write the file."""
    parser = argparse.ArgumentParser("mmrl keep", description=__doc__.partition(": ")[2], allow_abbrev=False)
    add_paths(parser)
    parser.add_argument("--max_per_record", type=int, metavar="N", help="default: every distinct correct completion")
    args = parser.parse_args(words)
    require(args.max_per_record is None or args.max_per_record > 0, "--max_per_record must be at least 1.")
    module, data, predictions = open_run(args.run, args.out)

    from mmrl.datamodules.keep import Keeper
    from mmrl.datamodules.predictions import scored

    keeper, kept = Keeper(args.out.with_name(f"{args.out.stem}-media"), args.max_per_record), 0
    with atomic_write(args.out) as path, path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in keeper.records(scored(module, data, predictions)):
            print(json.dumps(record, ensure_ascii=False), file=file)
            kept += 1
        fates = ", ".join(f"{count:,} {fate}" for fate, count in keeper.counts.most_common()) or "none"
        if not kept:
            raise MMRLError(f"There is nothing to keep (completions: {fates}). Check the rewards and max_new_tokens.")
    print(f"Wrote {kept:,} of {len(predictions):,} records to {args.out}. Completions: {fates}.")
    if data.formatter.template or data.formatter.system_prompt:
        print("The prompts are as the records had them, so train with the same prompt_template and system_prompt.")
