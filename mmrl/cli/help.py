"""Help that prints at once, because it imports neither torch nor Lightning."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from importlib.metadata import version

from mmrl.cli.recipes import recipes
from mmrl.utils.errors import ConfigError, require, suggestion

# Each of these has a module of its name beside this one, with its own options and help.
TOOLS = {
    "audit": "Measure which tokens really change the chance of a right answer, and score the credit rules by that.",
    "check": "List every bad record of a dataset, without loading a model.",
    "compare": "Compare runs over their seeds: curves, scores with intervals, and paired differences.",
    "difficulty": "Score how hard each record is for a model, as the order of a curriculum.",
    "explain": "Show which tokens of a completion depend on the image, and on the order of frames.",
    "export": "Turn a checkpoint into a Hugging Face model folder, or a PEFT one.",
    "keep": "Turn the correct completions of a predict run into data for SFT.",
    "plan": "Say whether a run fits on its GPUs, and what a step takes, without weights, data or a GPU.",
}
COMMANDS = {
    "fit": "Train.",
    "validate": "Score a model on --data.val.",
    "test": "Score a model on --data.test.",
    "predict": "Write a model's completions to predictions.jsonl.",
    **TOOLS,
}

_OPTIONS = """\
Common options, which override the config:
  --config FILE_OR_RECIPE          a YAML file or a recipe; give several to layer them
  --model CLASS                    the method: GRPO (default), PEPO, VideoKTR, VPPO, PGPO, ..., SFT, or your own
  --model.model_name NAME          a Hub id, a model's folder, a PEFT folder or a checkpoint
  --model.rewards LIST             such as [MathAnswer,Format] or [my_rewards.py:accuracy]
  --model.group_size N             completions per prompt
  --model.max_new_tokens N         the longest completion
  --model.learning_rate RATE
  --data.train SOURCE              a JSONL file, or a Hub dataset as name@split
  --data.val SOURCE
  --data.media_root DIR            where relative media paths start
  --data.batch_size N              prompts in one rollout, on each rank
  --trainer.max_steps N            updates to train for
  --trainer.precision KIND         32-true, bf16-mixed or bf16-true
  --trainer.strategy NAME          fsdp or ddp, with --trainer.devices and --trainer.num_nodes
  --trainer.default_root_dir DIR   where run folders go
  --run_name NAME                  puts the run folder in DIR/NAME
  --seed_everything N
  --ckpt_path FILE                 the checkpoint to start from, or `last` for this run's newest

Every option (these take a few seconds):
  mmrl {command} --model.help PEPO
  mmrl {command} --data.help ImageDataModule
  mmrl {command} --help-all
  mmrl {command} --config quickstart --print_config"""


def quick_help(words: list[str]) -> str | None:
    """The help for this command line, or None if there is work to do."""
    if words == ["--version"]:
        return f"mmrl {version('mmrl')}"
    if not words or words[0] in ("-h", "--help"):
        return "\n\n".join(
            [
                "usage: mmrl COMMAND [options]",
                "Reinforcement learning for vision-language models, with per-token credit.",
                _table("Commands:", COMMANDS),
                _recipes(),
                "Start with `mmrl fit --config quickstart`. `mmrl COMMAND --help` lists the options.",
            ]
        )
    command = words[0]
    require(
        command in COMMANDS,
        f"{command!r} is not a command.{suggestion(command, COMMANDS)} Run `mmrl --help` for the list.",
    )
    if command not in TOOLS and {"-h", "--help"} & set(words):
        usage = f"usage: mmrl {command} [--config FILE_OR_RECIPE] [options]"
        return "\n\n".join([usage, COMMANDS[command], _OPTIONS.format(command=command), _recipes()])
    return None


def parser_of(tool: str, examples: str, usage: str | None = None) -> ArgumentParser:
    """A tool's parser, to which it adds its options."""
    return ArgumentParser(
        f"mmrl {tool}",
        usage and f"mmrl {tool} {usage}",
        TOOLS[tool],
        examples,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def reject_unknown(tool: str, words: list[str], known: Iterable[str], stray: str) -> None:
    """Reject what a tool's parser left over. ``stray`` is the message for a word that is no option, with a ``{}``."""
    for word in words:
        require(word.startswith("-"), stray.format(word))
        near = suggestion(word.lstrip("-").partition("=")[0], known, "--")
        raise ConfigError(f"There is no option {word}.{near} See `mmrl {tool} --help`.")


def _recipes() -> str:
    # A recipe's first line is a comment that says what it is.
    titles = {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in recipes().items()}
    return _table("Recipes:", titles)


def _table(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<18}{text}" for name, text in rows.items())])
