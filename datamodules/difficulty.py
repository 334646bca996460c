"""How hard a record is for a model, from several of its completions."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from mmrl.rewards.auto import voted_answer
from mmrl.rewards.runtime.completions import completions_of
from mmrl.utils.formats import FORMAT_VERSION

from .curriculum import record_checksum
from .predictions import Scored


def difficulty(record: Scored) -> dict[str, Any]:
    """Its line of the file. The correct answers are one cluster, and a completion with no firm answer is its own."""
    votes = map(voted_answer, completions_of(record.rollouts))
    answers = [True if correct else vote for correct, vote in zip(record.correct, votes, strict=True)]
    sizes = [*Counter(filter(None, answers)).values(), *[1] * answers.count(None)]
    verdicts = [each for each in record.correct if each is not None]
    return {
        "id": record.id,
        # The sum is exact, so that records with the same clusters tie in any order.
        "semantic_entropy": math.fsum(size / len(answers) * math.log(len(answers) / size) for size in sizes),
        "pass_rate": fmean(verdicts) if verdicts else None,
        "completions": len(answers),
        "unanswered": answers.count(None),
        "record_checksum": record_checksum(record.sample),
        "format_version": FORMAT_VERSION,
    }
