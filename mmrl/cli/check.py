"""``mmrl check``: every bad record of a dataset, found before a model is loaded."""

import json
import os
import sys
from argparse import ArgumentError, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any, TextIO

from mmrl.cli.help import parser_of, reject_unknown
from mmrl.utils.errors import ConfigError, MMRLError, require

_EXAMPLES = """\
examples:
  mmrl check train.jsonl --media_root images
  mmrl check --config run.yaml             every split; also the first prompt, and the rewards on references and cheats
  mmrl check new.jsonl --config run.yaml   another file, with that run's settings

A --config takes --model.* and --data.* options after it, as in `mmrl fit`.
The exit status is 1 if a record is bad, or if a reward fails or gives most references 0."""
_RUN_OPTIONS = ("--config", "-c", "--model", "--data", "--trainer", "--seed_everything")
# The machine that checks need not be the one that trains.
_LOCAL_TRAINER = {"accelerator": "cpu", "devices": "1", "num_nodes": "1", "strategy": "auto", "logger": "false"}
_DATA_OPTIONS = ("media_root", "columns", "encoding", "fetch_urls")


def run(words: list[str]) -> None:
    """Check the data that a command line names, print what was found, and exit with 1 if any record is bad."""
    args, run_args = _parse(words)
    out = sys.stdout
    problems: list[dict[str, str]] = []
    findings: dict[str, list[Any]] = {"cheats": [], "constants": [], "prompts": []}

    def report(found: list[dict[str, str]]) -> None:
        problems.extend(found)
        for problem in [] if args.json else found:
            _write(f"{problem['record']}: {problem['message']}", out)

    with redirect_stdout(sys.stderr):  # so that a reward's own prints cannot spoil the JSON
        module, data = _build(args, run_args)
        records = 0
        for split in _splits(module, data, args.file):
            sets = data._sets_of(split)
            for own in sets:
                count, lines = _check(module, own, split, args, report, findings)
                records += count
                _write("\n".join(lines), sys.stderr if args.json else out)
            report(_split_problems(data, sets, split))
    if args.json:
        print(json.dumps({"records": records, "problems": problems, **({} if module is None else findings)}))
    else:
        verdict = (
            f"{len(problems):,} problem(s) in {records:,} records."
            if problems
            else f"All {records:,} records are usable."
        )
        paying = ", ".join(dict.fromkeys(each["reward"] for each in findings["cheats"]))
        print(f"\n{verdict}" + f" A policy can cheat {paying}: see above." * bool(paying))
    if problems:
        raise SystemExit(1)


def _parse(words: list[str]) -> tuple[Namespace, list[str]]:
    parser = parser_of("check", _EXAMPLES)
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a data file, a folder, a quoted glob, or name@split")
    add("--config", metavar="FILE_OR_RECIPE", help="check the data as this run would use them")
    add("--media_root", metavar="DIR", help="where relative media paths start (default: the file's folder)")
    add("--columns", metavar="MAP", help="your own column names, such as '{prompt: query, answer: label}'")
    add("--encoding", metavar="NAME", help="the encoding of a text file that is not in UTF-8")
    add("--fetch_urls", nargs="?", const="true", choices=["true", "false"], help="download media that are URLs")
    add("--workers", type=int, metavar="N", help="processes that decode media (default: one a core, up to 16)")
    add("--try_rewards", type=int, metavar="N", help="records of each split to try the rewards on (default: 32)")
    add("--json", action="store_true", help='print {"records": N, "problems": [{"record": ..., "message": ...}]}')
    own, run_args, rest = [], [], iter(words)
    for word in rest:
        if word.partition("=")[0].partition(".")[0] in _RUN_OPTIONS:
            run_args += [word] if "=" in word else [word, next(rest, "")]
        else:
            own.append(word)
    args, unknown = parser.parse_known_args(own)
    reject_unknown("check", unknown, vars(args), "mmrl check takes one FILE, but also got {!r}. Put a glob in quotes.")
    require(
        bool(args.file or run_args), "There is nothing to check. Give a file, or a --config. See `mmrl check --help`."
    )
    require(min(args.workers or 0, args.try_rewards or 0) >= 0, "--workers and --try_rewards must not be negative.")
    for name in _DATA_OPTIONS:
        run_args += [] if getattr(args, name) is None else [f"--data.{name}", getattr(args, name)]
    args.with_model = any(word.startswith(("--model", "--config", "-c")) for word in run_args)
    require(args.with_model or not args.try_rewards, "--try_rewards needs the rewards of a run. Give its --config.")
    return args, run_args


def _build(args: Namespace, run_args: list[str]) -> tuple[Any, Any]:
    """The LightningModule, if a run was described, and the DataModule."""
    datamodules = import_module("mmrl.datamodules")
    if not run_args:
        return None, datamodules.VideoDataModule()
    try:
        if args.with_model:
            here = [word for name, value in _LOCAL_TRAINER.items() for word in (f"--trainer.{name}", value)]
            cli = import_module("mmrl.cli.trainer").TrainerCLI(None, [*run_args, *here])
            module, data = cli.model, cli.datamodule
        else:
            parser = import_module("jsonargparse").ArgumentParser(exit_on_error=False, allow_abbrev=False)
            parser.add_subclass_arguments(datamodules.ImageDataModule, "data")
            config = parser.parse_args(["--data", "mmrl.datamodules.VideoDataModule", *run_args])
            module, data = None, parser.instantiate(config).data
    except (ArgumentError, ValueError) as error:
        if isinstance(error, MMRLError):
            raise
        raise ConfigError(import_module("mmrl.cli.messages").one_line(str(error))) from error
    require(isinstance(data, datamodules.ImageDataModule), "mmrl check knows only mmrl's own DataModules. Give a FILE.")
    return module, data


def _splits(module: Any, data: Any, file: str | None) -> Iterator[str]:
    """The splits to check. What two splits use alike is checked once."""
    if file:
        data.sources, data.curriculum = {"train": file}, None
    splits = [split for split, source in data.sources.items() if source is not None]
    require(bool(splits), "The config names no data. Set --data.train, or give a file.")
    seen = []
    for split in splits:
        if (use := (data.sources[split], split == "train" and not _is_scored(module, split))) not in seen:
            seen.append(use)
            yield split


def _split_problems(data: Any, sets: list[Any], split: str) -> list[dict[str, str]]:
    """A ``group_by`` or a curriculum that would stop the run."""
    try:
        if split in ("val", "test"):
            data._check_categories([each for each in sets if split in each.samples], split)
        if split == "train" and split in data.samples:
            data._set_stages()
    except import_module("mmrl.datamodules.samples").BadRecord:
        pass  # it has been reported
    except MMRLError as error:
        return [{"record": split, "message": str(error)}]
    return []


def _is_scored(module: Any, split: str) -> bool:
    """Whether rewards will read the references of this split."""
    return split != "predict" and (split != "train" or getattr(module, "uses_rewards", True))


def _check(
    module: Any, data: Any, split: str, args: Namespace, report: Callable[..., None], findings: dict[str, list[Any]]
) -> tuple[int, list[str]]:
    """One dataset's record count and summary. Its problems are reported as they are found."""
    checking = import_module("mmrl.datamodules.check.records")
    source = data.sources[split]
    name = source if isinstance(source, str) else split
    name = f"{data._set.name} ({name})" if data._set.name else name
    preparer = module and ((split == "train" and getattr(module, "train_preparer", None)) or module.preparer)
    try:
        dataset = checking.open_dataset(data, split, preparer)
    except MMRLError as error:
        report([{"record": name, "message": str(error)}])
        return 0, [f"\n{name}: cannot be opened"]
    data.samples[split] = dataset.samples
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, 16, len(dataset) // 8) if args.workers is None else args.workers
    total = checking.DatasetStats()
    with import_module("tqdm").tqdm(total=len(dataset), desc=name, unit=" records", disable=None, leave=False) as bar:
        for found in checking.inspect_records(dataset, workers):
            report(found.problems)
            total.add(found)
            bar.update(found.records)
    is_scored = _is_scored(module, split)
    rows = list(_summary(total, preparer and preparer.max_prompt_tokens, is_scored))
    if module is not None and is_scored and args.try_rewards != 0:
        scored = import_module("mmrl.datamodules.check.rewards").try_rewards(
            data._set.rewards or module.rewards, dataset, args.try_rewards or 32, total, module.sampling.max_new_tokens
        )
        report(scored.problems + [{"record": name, "message": fault} for fault in scored.faults()])
        rows += _reward_rows(scored)
        findings["cheats"] += [{"dataset": name, **each} for each in scored.cheats()]
        findings["constants"] += [{"dataset": name, **each} for each in scored.constants()]
    lines = [f"\n{name}: {total.records:,} records, {len(total.problems):,} bad"]
    lines += [f"  {title:<14} {text}" for title, text in rows]
    if first := import_module("mmrl.datamodules.check.first_prompt").first_prompt(dataset):
        findings["prompts"].append({"dataset": name, "record": first[0], "prompt": first[1]})
        lines += [f"--- The first prompt, {first[0]}" + ", before any chat template" * (not preparer), first[1], "---"]
    return total.records, lines


def _reward_rows(scored: Any) -> Iterator[tuple[str, str]]:
    yield from (("reward", line) for line in scored.lines())
    for each in scored.cheats():
        text = each["completion"] if len(each["completion"]) <= 80 else f"{each['completion'][:77]}..."
        paid = "{reward} pays {cheat} on {paid} of {records} records".format(**each)
        yield "cheat", f"{paid}: {text!r} gets {each['score']:.3g} on {each['record']}"
    for each in scored.constants():
        yield "baseline", "{reward} gives the best constant answer, {answer!r}, a mean of {score:.3g}".format(**each)


def _summary(found: Any, limit: int | None, is_scored: bool) -> Iterator[tuple[str, str]]:
    if found.kinds:
        yield "media", ", ".join(f"{kind}: {count:,}" for kind, count in found.kinds.most_common())
    for title, counts in [
        ("image size", found.image_sizes),
        ("frame size", found.frame_sizes),
        ("frames sampled", found.frame_counts),
        ("seconds", found.video_seconds),
    ]:
        if counts:
            yield title, _range(counts)
    if found.prompt_tokens:
        over = sum(count for length, count in found.prompt_tokens.items() if limit and length > limit)
        yield (
            "prompt tokens",
            _range(found.prompt_tokens) + (f"; {over:,} over the limit of {limit:,}" if limit else ""),
        )
    if found.response_tokens:
        yield "reply tokens", _range(found.response_tokens)
    if found.without_answer and is_scored:
        yield (
            "no answer",
            f"{found.without_answer:,} record(s). If they have one, map it: --data.columns '{{answer: NAME}}'",
        )


def _range(counts: Counter[Any]) -> str:
    values = sorted(counts.elements(), key=lambda value: value[0] * value[1] if isinstance(value, tuple) else value)
    low, middle, high = (
        f"{value[0]} x {value[1]}" if isinstance(value, tuple) else f"{value:,}"
        for value in (values[0], values[len(values) // 2], values[-1])
    )
    return low if len(counts) == 1 else f"from {low} to {high}, median {middle}"


def _write(text: str, file: TextIO) -> None:
    """Above any progress bar, and with control characters escaped."""
    printable = import_module("mmrl.pages.writing").printable
    import_module("tqdm").tqdm.write("\n".join(map(printable, text.split("\n"))), file)
