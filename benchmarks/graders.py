"""How often the graders agree with benchmarks' own verdicts, and how their time grows with an answer's length.

    python benchmarks/graders.py agreement [FOLDER] [--half even|odd] [--show]
    python benchmarks/graders.py time [--length 20000] [--rewards NAME ...] [--texts TEXT ...]

FOLDER holds JSON Lines files. Each line has the `reward` to use, a `question`, a model's `response`, the `reference`,
and the benchmark's verdict as `official`. The graders' rules were tuned on the even lines, counted from 0.
"""

import argparse
import gc
import json
import time
from contextlib import closing
from pathlib import Path

import mmrl.rewards
from mmrl.records.sample import Sample
from mmrl.rewards import BoxIoU, Completion

GRADED = Path(__file__).resolve().parents[2] / "shared/samples/graded"
HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
QUESTION = "Is the last one red?\nA. salt\nB. basil\nC. olive oil\nD. 5"
REFERENCES = {
    "AutoAnswer": "3 cubes",
    "ExactAnswer": "basil",
    "Format": "",
    "MathAnswer": "2x + 1",
    "MultipleChoice": "B",
    "NumberAnswer": "5",
    "OCRAnswer": "No parking at any time",
    "SetMatch": "salt, basil",
    "TemporalIoU": "[1, 2]",
    "YesNo": "yes",
}
# Each is repeated to fill an answer.
HOSTILE = [
    *' \n9aA(*{\\$"²',
    *("1,", "1.", "1 ", "1/", "1=", "1:", "-1", "A, ", "A. ", "A\n", "a or ", "one ", "minus ", "ly ", "_a ", "√("),
    *("not 5 ", "yes no ", "olive ", "so 5. ", "wait, ", "answer is ", "The answer is B. ", "one hundred ", "5 cm "),
    *("<think>", "</think>", "<answer>", "<answer>5</answer>", "\\boxed{", "\\boxed{1}", "\\text{", "\\frac{1}{"),
]


def completion(text: str, reference: str, question: str) -> Completion:
    return Completion(
        text, Sample([{"role": "user", "content": [{"type": "text", "text": question}]}], answer=reference)
    )


def is_paid(record: dict) -> bool:
    with closing(getattr(mmrl.rewards, record["reward"])()) as reward:
        return reward.score(completion(record["response"], record["reference"], record["question"])) == 1


def agreement(folder: Path, halves: list[str], show: bool) -> None:
    print("| File | Lines | Answers | Agreement | Paid, but marked wrong | Missed |\n|---|---|---|---|---|---|")
    for path in sorted(folder.glob("*.jsonl")):
        with path.open(encoding="utf-8") as file:
            records = [json.loads(line) for line in file]
        graded = [(record, is_paid(record)) for record in records]
        for half in halves:
            chosen, paid, missed = graded[HALVES[half]], 0, 0
            for record, right in chosen:
                paid += right and not record["official"]
                missed += record["official"] and not right
                if show and half == halves[0] and right != record["official"]:
                    print(record)
            shares = (f"{count / len(chosen):.1%}" for count in (len(chosen) - paid - missed, paid, missed))
            print(f"| {path.stem} | {half} | {len(chosen)} | {' | '.join(shares)} |")


def growth(length: int, names: list[str] | None, pieces: list[str]) -> None:
    """Four times the length takes four times as long if the time is linear, and 16 times if it is quadratic."""
    rewards = [(getattr(mmrl.rewards, name)(), reference) for name, reference in REFERENCES.items()]
    rewards.append((BoxIoU("0-1", "xyxy", "0-1"), "[0, 0, 1, 1]"))
    gc.disable()  # a collection takes longer than most answers do
    print(f"| Reward | Slowest text | {length:,} characters | {4 * length:,} | Ratio |\n|---|---|---|---|---|")
    for reward, reference in rewards:
        if names and type(reward).__name__ not in names:
            continue
        with closing(reward):
            _seconds(reward, "1", reference)  # imports and subprocesses
            times = {
                piece: [_seconds(reward, piece * (size // len(piece)), reference) for size in (length, 4 * length)]
                for piece in pieces
            }
        piece, (short, long) = max(times.items(), key=lambda item: item[1][1])
        name = type(reward).__name__
        print(f"| {name} | `{piece!r}` | {short * 1e3:.0f} ms | {long * 1e3:.0f} ms | {long / short:.1f} |", flush=True)


def _seconds(reward: mmrl.rewards.Reward, text: str, reference: str) -> float:
    """CPU time in this process. MathAnswer's subprocess parses no formula beyond a fixed length."""
    start = time.process_time()
    reward.score(completion(text, reference, QUESTION))
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["agreement", "time"], nargs="?", default="agreement")
    parser.add_argument("folder", type=Path, nargs="?", default=GRADED)
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--show", action="store_true", help="print each answer on which the verdicts differ")
    parser.add_argument("--length", type=int, default=20_000)
    parser.add_argument("--rewards", nargs="+", choices=[*REFERENCES, "BoxIoU"], help="time only these")
    parser.add_argument("--texts", nargs="+", default=HOSTILE, help="what is repeated to fill an answer")
    arguments = parser.parse_args()
    if arguments.measure == "time":
        growth(arguments.length, arguments.rewards, arguments.texts)
    elif not any(arguments.folder.glob("*.jsonl")):
        parser.error(f"{arguments.folder} holds no .jsonl file. Name the folder of graded answers.")
    else:
        agreement(arguments.folder, [arguments.half] if arguments.half else list(HALVES), arguments.show)
