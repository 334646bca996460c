"""An audit from its first record to its report."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from tqdm import tqdm

from mmrl.advantages import UnscaledAdvantage
from mmrl.audit.bench import Bench, attach
from mmrl.audit.folder import Folder, Group
from mmrl.audit.report import Report, Shown
from mmrl.audit.rules import Rules, choose_rules
from mmrl.audit.truth import token_values
from mmrl.datamodules import ImageDataModule
from mmrl.datamodules.mixing import Mixture
from mmrl.modules import GRPO
from mmrl.pages.tokens import token_texts
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError, at_least_one, require
from mmrl.utils.seeds import derive_seed, generator


def audit(
    module: GRPO,
    data: ImageDataModule,
    credit: Rules | None = None,
    *,
    records: int = 32,
    completions: int = 4,
    branches: int = 16,
    budget: int | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    trainer: Trainer | None = None,
    progress: bool = True,
) -> Report:
    """Estimate how much each token changed the chance of a right answer, and score credit rules against that.

    Args:
        module: Gives the model, the sampler, the sampling settings and the rewards.
        data: Its training records are taken in a random order.
        credit: The rules, in a list or by name. Default: the module's own, and each built-in one that applies.
        records: How many have a group sampled. One whose group ties costs nothing more.
        completions: How many of a group are branched.
        branches: Continuations at each token, in two equal halves.
        budget: Nothing further is begun once this many tokens have been sampled.
        out: A folder for the page, the JSON and what was sampled. An audit that it holds is resumed.
        seed: Fixes the records and all that is sampled.
        trainer: Gives the device and the precision. Default: Lightning's.
        progress: Whether to show a progress bar.
    """
    at_least_one(records=records, completions=completions, budget=budget)
    require(branches >= 2 and branches % 2 == 0, f"branches must be even and at least 2, got {branches}. Try 16.")
    attach(module, data, trainer)
    rules, left_out = choose_rules(module, credit)
    bench = Bench(module, rules, seed)
    with bench.serving():
        settings = {"seed": seed, "completions": completions, "branches": branches, **bench.settings()}
        folder = Folder(None if out is None else Path(out), settings)
        report = Report(module.model_name, settings, list(rules), left_out)
        total = min(records, len(_records(data)))
        try:
            with tqdm(total=total, desc="Audit", unit="record", disable=not progress) as bar:
                bench.on_sampled = lambda: bar.set_postfix(completions=len(report.completions), tokens=bench.sampled)
                for number, prompt in enumerate(islice(_prompts(data, bench, seed), records)):
                    for _ in _steps(number, prompt, bench, folder, report):
                        if budget and report.sampled_tokens >= budget:
                            report.stopped = "budget"
                            break
                    if report.stopped:
                        break
                    bar.update()
        except KeyboardInterrupt:
            report.stopped = "interrupted"
            _write(folder, report)
            raise
    _write(folder, report)
    return report


def _records(data: ImageDataModule) -> Sequence[Sample]:
    """Each once. A mixture's repeats would narrow the intervals."""
    samples = data.samples["train"]
    return samples.unweighted() if isinstance(samples, Mixture) else samples


def _prompts(data: ImageDataModule, bench: Bench, seed: int) -> Iterator[Prompt]:
    dataset = data._dataset(_records(data), bench.preparer)
    for index in torch.randperm(len(dataset), generator=generator(seed, "audit records")).tolist():
        if isinstance(prompt := dataset[index], Prompt):
            yield prompt
            bench.forget()
        elif dataset.skip_bad and isinstance(prompt, RecordError):
            warnings.warn(f"Skipped {prompt}", stacklevel=1)
        else:
            raise prompt


def _steps(number: int, prompt: Prompt, bench: Bench, folder: Folder, report: Report) -> Iterator[None]:
    """Add a record to the report. It yields before each piece of sampling, even one that the folder has already."""
    yield
    sample, settings, rollouts = prompt.sample, report.settings, None
    digest = derive_seed(prompt.seed, prompt.ids.numpy().tobytes(), repr((sample.answer, sample.options, settings)))
    if (group := folder.group(number, digest, sample.where)) is None:
        rollouts = bench.judged(prompt, ids := bench.group(prompt))
        folder.keep(number, group := Group(digest, ids, rollouts.reward.tolist()))
    directions = UnscaledAdvantage()(torch.tensor(group.accuracy), torch.zeros(len(group.ids), dtype=torch.long)).sign()
    rows = directions.nonzero()[: settings["completions"], 0].tolist()
    report.records += 1
    report.unjudged += (unjudged := all(map(math.isnan, group.accuracy)))
    report.tied += not (rows or unjudged)
    report.sampled_tokens += sum(map(len, group.ids))
    claims = bench.claims(rollouts or bench.judged(prompt, group.ids), group.accuracy) if rows else {}
    for place, row in enumerate(rows):
        yield
        own = group.ids[row]
        if place == len(group.values):
            before, seed = bench.sampled, derive_seed(number, row)
            values = token_values(
                prompt, own, group.accuracy[row], settings["branches"], seed, bench.branch, bench.judge
            )
            group.values.append(values.tolist())
            group.tokens.append(bench.sampled - before)
            folder.keep(number, group)
        claimed = {name: credit[row, : len(own)].double().numpy() for name, credit in claims.items()}
        texts = token_texts(bench.preparer.adapter.tokenizer, own)
        measured = (number, int(directions[row]), np.array(group.values[place]), claimed)
        report.completions.append(Shown(*measured, sample, prompt.previews, *texts))
        report.sampled_tokens += group.tokens[place]


def _write(folder: Folder, report: Report) -> None:
    if folder.path and report.records:
        folder.write("audit.json", json.dumps(report.as_json()) + "\n")
        folder.write("audit.html", report.as_page())
