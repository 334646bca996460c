"""``mmrl explain``: which tokens of a completion depend on the image, and which on the order of frames."""

import json
import os
import re
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from mmrl.cli.export import add_trust_option
from mmrl.cli.help import parser_of, reject_unknown
from mmrl.records.sample import Sample
from mmrl.utils.errors import ConfigError, MMRLError, at_least_one, brief, require

_EXAMPLES = """\
examples:
  mmrl explain --model Qwen/Qwen2.5-VL-3B-Instruct --image chart.png --prompt "Which bar is highest?" --out chart.html
  mmrl explain --model exported --video cups.mp4 --prompt "Where is the ball?" --completion "Left." --out cups.html"""
# The loaders' messages speak of a training run. Here the same settings have other names.
_WORDING = {
    r"--model\.teacher\.model_name": "--teacher",
    r"--model\.model_name": "--model",
    r"--(model|data)\.(?=processor|chat_template_kwargs|revision|trust_remote_code|num_frames)": "--",
    r", or take the record out": "",
    r"the record lists": "the command gives",
}


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and write the page."""
    options = _parse(words)
    try:
        explanation = _explain(options)
    except MMRLError as error:
        message = str(error)
        for pattern, wording in _WORDING.items():
            message = re.sub(pattern, wording, message)
        raise ConfigError(message) from error
    write_whole = import_module("mmrl.pages.writing").write_whole
    files = {options.out: explanation.as_page(options.model, given=options.completion is not None)}
    if options.json:
        files[options.json] = json.dumps(explanation.as_json()) + "\n"
    for path, text in files.items():
        try:
            write_whole(path, text)
        except OSError as error:
            raise ConfigError(f"Cannot write {path} ({brief(error)}). Choose another place.") from error
        print(f"Wrote {path}")


def _parse(words: list[str]) -> Namespace:
    """Raises every error that needs no heavy import."""
    usage = "--model NAME_OR_DIR (--image FILE | --video FILE) --prompt TEXT --out FILE [options]"
    parser = parser_of("explain", _EXAMPLES, usage)
    add = parser.add_argument
    add("--model", metavar="NAME_OR_DIR", help="a Hugging Face Hub id, a model's folder, a PEFT folder or a checkpoint")
    add("--image", metavar="FILE", action="append", default=[], help="an image; repeat it for several")
    add("--video", metavar="FILE", help="a video file, or a folder of frames one second apart")
    add("--prompt", metavar="TEXT", help="the question; the media come first, unless <image> or <video> places them")
    add("--completion", metavar="TEXT", help="the completion to explain (default: the model's own, greedy)")
    add("--out", metavar="FILE", type=Path, help="the HTML page to write")
    add("--json", metavar="FILE", type=Path, help="write the tokens and their numbers here too")
    add("--num_frames", metavar="N", type=int, help="frames to take from the video (default: 8)")
    add("--max_new_tokens", metavar="N", type=int, default=256, help="the longest completion (default: 256)")
    add("--teacher", metavar="NAME_OR_DIR", help="also show by how much this model finds each token likelier")
    add("--teacher_hint", metavar="TEXT", help="text that the teacher alone reads (default teacher: the model itself)")
    add("--processor", metavar="NAME_OR_DIR", help="where the processor is (default: with the model)")
    add("--processor_kwargs", metavar="MAP", default="{}", help="as in training: '{do_image_splitting: false}'")
    add("--chat_template_kwargs", metavar="MAP", default="{}", help="as in training: '{enable_thinking: false}'")
    add("--reply_prefix", metavar="TEXT", help="as in training: the start of the reply, ahead of the completion")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a model on the Hub")
    add_trust_option(parser)
    add("--device", metavar="NAME", help="such as cpu or cuda:1 (default: cuda if there is one)")
    add("--seed", metavar="N", type=int, default=0, help="fixes the shuffles and the blackened patches (default: 0)")
    options, unknown = parser.parse_known_args(words)
    reject_unknown("explain", unknown, vars(options), "{!r} belongs to no option. Put a text with spaces in quotes.")
    for name in ("model", "prompt", "out"):
        require(bool(getattr(options, name)), f"--{name} is not set. See `mmrl explain --help`.")
    require(bool(options.image) != bool(options.video), "Give either --image or --video.")
    require(options.video or options.num_frames is None, "--num_frames has no effect without --video. Take it out.")
    at_least_one(**{"--num_frames": options.num_frames, "--max_new_tokens": options.max_new_tokens})
    for name in ("prompt", "completion", "reply_prefix"):
        require(not re.search("[\ud800-\udfff]", getattr(options, name) or ""), f"--{name} is not valid UTF-8.")
    _check_files(options)
    options.processor_kwargs = _mapping("--processor_kwargs", options.processor_kwargs)
    options.chat_template_kwargs = _mapping("--chat_template_kwargs", options.chat_template_kwargs)
    return options


def _check_files(options: Namespace) -> None:
    flag, media = ("--video", [options.video]) if options.video else ("--image", options.image)
    for name in media:
        require(os.path.exists(name), f"{flag} {name[:200]!r} does not exist. Give the path of a local file.")
    taken = {os.path.realpath(name): flag for name in media}
    for flag, path in {"--out": options.out, "--json": options.json}.items():
        if path is not None:
            is_file = os.path.isfile(path) or not os.path.exists(path)
            require(is_file, f"{flag} {path} is a folder or a device. Give the name of a file.")
            other = taken.setdefault(os.path.realpath(path), flag)
            require(other == flag, f"{flag} and {other} are both {path}. Give {flag} a file of its own.")


def _mapping(flag: str, text: str) -> dict[str, Any]:
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        values = None
    require(
        isinstance(values, dict) and all(isinstance(key, str) for key in values),
        f"{flag} must be a map, such as '{{do_image_splitting: false}}'; got {text!r}.",
    )
    return values


def _sample(options: Namespace) -> Sample:
    readers = import_module("mmrl.datamodules")
    images = [readers.load_image(name) for name in options.image]
    clips = [readers.load_video(options.video, options.num_frames or 8, frame_rate=1)] if options.video else []
    chat = import_module("mmrl.datamodules.layouts.chat").Chat.read(options.prompt)
    chat.place({"image": len(images), "video": len(clips)})
    return Sample(chat.messages, images, clips, columns={"hint": options.teacher_hint}, origin="--prompt")


def _teachers(options: Namespace, origin: Any, adapter: Any) -> Any:
    from mmrl.teachers.roster import Roster, Teacher

    if not (options.teacher or options.teacher_hint):
        return None
    return Roster([Teacher(options.teacher, hint=options.teacher_hint and "{{ hint }}")], origin, adapter)


def _explain(options: Namespace) -> Any:
    import torch
    import transformers

    from mmrl.pages.explanation import completion_ids, explain
    from mmrl.policy.loading import load_adapter, load_policy
    from mmrl.policy.origin import find_origin
    from mmrl.policy.policy import PolicyOptions
    from mmrl.policy.preparer import Preparer
    from mmrl.records.rollouts import Sampling

    # SmolVLM's video processor remarks on every setting that is meant for its image processor.
    transformers.logging.get_logger("transformers.video_processing_utils").setLevel(transformers.logging.ERROR)
    try:
        device = torch.zeros(1, device=options.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ConfigError(f"--device {options.device} cannot be used ({brief(error)}). Try cpu.") from error
    sample = _sample(options)
    names = ("revision", "processor", "processor_kwargs", "chat_template_kwargs")
    settings = {name: getattr(options, name) for name in names}
    origin = find_origin(options.model, trust_remote_code=options.trust_remote_code == "true", **settings)
    adapter = load_adapter(origin)
    preparer, teachers = Preparer(adapter, None, reply_prefix=options.reply_prefix), _teachers(options, origin, adapter)
    prompt = (teachers.preparer(preparer) if teachers else preparer)(sample, sample.images, sample.videos)
    ids = None if options.completion is None else completion_ids(adapter, options.completion)
    length = len(ids) if ids else options.max_new_tokens
    require(
        len(prompt) + length <= (adapter.context_length or float("inf")),
        f"The prompt ({len(prompt)} tokens) and the completion ({length}) do not fit the model's context of "
        f"{adapter.context_length}. Lower --num_frames or --max_new_tokens, or the image size in --processor_kwargs.",
    )
    dtype = torch.float32 if device.type == "cpu" else "auto"
    policy = load_policy(origin, adapter, PolicyOptions(), dtype).to(device)
    if teachers:
        teachers.load(lambda found, own: load_policy(found, own, PolicyOptions(), dtype).to(device))
    return explain(policy, prompt, Sampling(temperature=0, max_new_tokens=length, seed=options.seed), ids, teachers)
