"""What it costs to run a reward function in a subprocess: python benchmarks/reward_overhead.py"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from mmrl.records.sample import Sample
from mmrl.rewards import Completion, FunctionReward
from mmrl.rewards.runtime.runner import Runner, TimedRunner

SOURCE = """
def one_at_a_time(solution_str): return len(solution_str)
def batch(completions): return [len(chat[0]["content"]) for chat in completions]
"""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    """512 prompts with 5 completions of 512 tokens each, and functions that do next to nothing."""
    chat = [{"role": "user", "content": [{"type": "text", "text": "How many?"}]}]
    samples = [Sample(chat, answer=str(index)) for index in range(512)]
    completions = [Completion(f"{n} " + "word " * 511, each, list(range(512))) for each in samples for n in range(5)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rewards.py"
        file.write_text(SOURCE)
        for name in ("batch", "one_at_a_time"):
            for kind in (Runner, TimedRunner):
                start = time.perf_counter()
                with closing(kind(FunctionReward(f"{file}:{name}"))) as runner:
                    start_up = time.perf_counter() - start
                    best = min(seconds(lambda: runner.scores(completions)) for _ in range(5))
                    memory = sum(child.memory_info().rss for child in psutil.Process().children()) / 2**20
                print(f"{name:<14} {kind.__name__:<12} start {start_up:.2f} s, score {best:.3f} s, {memory:.0f} MiB")


if __name__ == "__main__":
    main()
