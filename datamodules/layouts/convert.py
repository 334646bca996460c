"""From a record's fields, in any trainer's layout, to a ``Sample``."""

import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError

from ..media.locate import MediaResolver, image_options
from .chat import Chat, as_text
from .fields import Fields, as_list, fold, holds_value
from .responses import implicit_prompt, read_responses
from .swift import fill_objects, swift_query
from .video_r1 import video_r1

_VIDEO_FILE = re.compile(r"[^\n]*\.(mp4|m4v|mkv|webm|avi|mov|mpe?g|wmv|flv)", re.IGNORECASE)
_IMAGE_FILE = re.compile(r"[^\n]*\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
_MEDIA_FIELD = re.compile(r"(image|img|video|audio)s?(?:_?(?:paths?|files?|urls?|(\d+)))?")
_TAGGED = re.compile(r"\s*<answer>(.*)</answer>\s*", re.DOTALL)
_LETTERED = re.compile(r"\s*\(?[A-Za-z][.):]")
# Rewards look these up by name, so they are there in lower case however the file spells them.
_REWARD_COLUMNS = {
    *("prompt", "messages", "conversations", "problem", "question"),
    *("answer", "solution", "ground_truth", "options", "id", "problem_id", "problem_type", "data_type", "data_source"),
    *("reward_model", "extra_info", "ability", "objects", "accu_reward_method", "width", "height"),
}


def to_sample(fields: Fields, media: MediaResolver) -> Sample:
    """Read one record, and check that the files it names exist."""
    for layout in (swift_query, implicit_prompt, video_r1):
        layout(fields)
    prompt_field, prompt = fields.find("prompt")
    if prompt_field is None or (isinstance(prompt, str) and not prompt.strip()):
        raise RecordError(
            f"it has no prompt. Put one in {' or '.join(fields.columns.fields['prompt'])}, or map your own column with "
            f"--data.columns '{{prompt: NAME}}'; it has {', '.join(map(str, fields.record))[:300]}."
        )
    is_text = isinstance(prompt, str)
    if is_text and (prompt_field != "prompt" or "options" in fields.columns.mapping):
        prompt = _with_options(prompt, fields.find("options")[1])
    chat = Chat.read(prompt)
    system = fields.get("system")
    if not is_text and isinstance(system, str) and chat.messages[0]["role"] != "system":
        chat = Chat.read([{"role": "system", "content": system}, *as_list(prompt)])
    if isinstance(objects := fields.get("objects"), Mapping):
        fill_objects(chat, objects)

    images, videos, used = _media(fields, chat, media)
    _reject_unread_media(fields, used, bool(images), bool(videos))
    if prompt_field == "conversations" and videos and not images and not chat.count("video"):
        for part in chat.parts("image"):  # LLaVA uses <image> for a video too
            part["type"] = "video"
    chat.place({"image": len(images), "video": len(videos)})

    media_names = {*fields.columns.fields["images"], *fields.columns.fields["videos"]}
    columns = {name: value for name, value in fields.record.items() if fold(name) not in media_names}
    for name in (_REWARD_COLUMNS & fields.spellings.keys()) - columns.keys() - media_names:
        columns[name] = fields.get(name)
    answer_field, answer = fields.find("answer")
    if answer_field is None and holds_value(chat.reply.content) and "answer" not in fields.columns.mapping:
        answer_field, answer = "solution", chat.reply.content
        columns["solution"] = answer
    return Sample(
        messages=chat.messages,
        images=[media.image(source) for source in images],
        image_options={index: options for index, source in enumerate(images) if (options := image_options(source))},
        videos=videos,
        answer=_answer_text(answer, unwrap=answer_field == "solution"),
        columns=columns,
        responses=read_responses(fields, chat.reply),
        plain_text=is_text and prompt_field == "prompt" and not (used or any(map(fields.has, media_names))),
    )


def _answer_text(answer: Any, unwrap: bool) -> str | None:
    tagged = _TAGGED.fullmatch(answer) if unwrap and isinstance(answer, str) else None
    return None if answer is None else as_text(tagged[1].strip() if tagged and "<answer>" not in tagged[1] else answer)


def _with_options(question: str, options: Any) -> str:
    """The question with its choices under it, unless it already lists them."""
    if isinstance(options, Mapping):
        options = [f"{letter}. {text}" for letter, text in options.items() if text is not None]
    choices = [str(option).strip() for option in as_list(options)]
    if isinstance(options, str) or all(map(_LETTERED.match, choices)) or len(choices) > len(ascii_uppercase):
        listed = all(choice in question for choice in choices)
    else:
        lettered = list(zip(ascii_uppercase, choices, strict=False))
        listed = all(re.search(rf"{letter}[.):]\s*{re.escape(choice)}", question) for letter, choice in lettered)
        choices = [f"{letter}. {choice}" for letter, choice in lettered]
    return question if listed else "\n".join([question, "Options:", *choices])


def _media(fields: Fields, chat: Chat, media: MediaResolver) -> tuple[list[Any], list[Any], set[str]]:
    """The images, the videos, and the fields that they came from."""
    found = {"image": fields.find("images"), "video": fields.find("videos")}
    kind = fold(fields.get("data_type"))  # Video-R1 has one field for both
    if kind in found and found[kind][0] is None and f"{kind}s" not in fields.columns.mapping:
        if fields.get("path") is None and not chat.media[kind]:
            raise RecordError(f"its data_type is {kind}, but it has no 'path'. Add one.")
        found[kind] = ("path", fields.get("path"))
    name, videos = found["video"]
    if name not in (None, "videos") and isinstance(videos, list) and not all(map(_is_video, videos)):
        found["video"] = (name, [videos])  # one video, as a list of frames
    sources = {}
    for kind, (name, value) in found.items():
        if value is not None and chat.media[kind]:
            raise RecordError(f"it has {kind}s both in {name!r} and inside its messages. Keep one of the two.")
        sources[kind] = as_list(value) or chat.media[kind]
    timing = {"start": "video_start", "end": "video_end", "frame_rate": "frame_rate"}
    settings = {name: _number(fields.find(role)[1]) for name, role in timing.items()} if sources["video"] else {}
    return (
        sources["image"],
        [media.video(source, settings) for source in sources["video"]],
        {name.partition(".")[0] for name, _ in found.values() if name},
    )


def _is_video(source: Any) -> bool:
    """Whether this is a whole video, and not one frame."""
    if isinstance(source, Mapping):
        return source.get("video") is not None or _is_video(source.get("path"))
    return isinstance(source, list) or (
        isinstance(source, str) and bool(_VIDEO_FILE.fullmatch(source.partition("?")[0]))
    )


def _number(value: Any) -> Any:
    """In CSV a number is text."""
    with suppress(ValueError):
        return float(value.replace(",", ".")) if isinstance(value, str) else value
    return value


def _reject_unread_media(fields: Fields, used: set[str], has_images: bool, has_videos: bool) -> None:
    """Training on the text alone would raise no error, and learn nothing of the image."""
    mapping, roles = fields.columns.mapping, fields.columns.fields
    passed = {
        *used,
        *roles["prompt"],
        *roles["answer"],
        *roles["response"],
        *roles["rejected"],
        *roles["id"],
        *roles["options"],
        *roles["images"],
        *roles["videos"],
    }
    for spelling, value in fields.record.items():
        name = fold(spelling)
        if name in passed or not holds_value(value) or isinstance(first := as_list(value)[0], int | float):
            continue
        named = _MEDIA_FIELD.fullmatch(name)
        path = first.get("path") if isinstance(first, Mapping) else first
        path = path if isinstance(path, str) and len(path) < 4096 else ""
        is_video = bool(_VIDEO_FILE.fullmatch(path) or (named and named[1] == "video"))
        role = "videos" if is_video else "images"
        if named and named[1] == "audio":
            if name in ("audio", "audios") or not (has_images or has_videos):
                raise RecordError(f"its field {spelling!r} holds media that would not be read. Remove it.")
        elif role in mapping:
            continue
        elif has_images or has_videos:
            # Beside media that are read, a file name in another field is most often a note of where they came from.
            if named and (named[2] or not (has_videos if is_video else has_images)) and not path.startswith("http"):
                raise _unread(spelling, role)
        else:
            is_embedded = isinstance(first, bytes) or (isinstance(first, Mapping) and first.get("bytes") is not None)
            is_uri = isinstance(first, str) and first.startswith(("data:image/", "data:video/"))
            if named or is_video or is_embedded or is_uri or _IMAGE_FILE.fullmatch(path):
                if name == "path" and (kind := fields.get("data_type")) is not None:
                    raise RecordError(
                        f"its data_type is {kind!r:.80}, so its 'path' would not be read. Write image or video."
                    )
                raise _unread(spelling, role)


def _unread(name: str, role: str) -> RecordError:
    return RecordError(
        f"its field {name!r} holds media that would not be read. List them under {role!r}, or map the column with "
        f"--data.columns '{{{role}: {name}}}'. If the model is not meant to see them, use '{{{role}: null}}'."
    )
