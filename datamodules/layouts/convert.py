"""From a record's fields, in any trainer's or benchmark's layout, to a ``Sample``."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError

from ..media.locate import image_options
from ..warn_once import warn_once
from .chat import Chat, as_text
from .damage import SPREADSHEET_ERROR, check_texts
from .fields import Fields, as_list, fold, holds_value
from .mathvista import mathvista
from .mmmu import mmmu, place_numbered
from .mvbench import mvbench
from .options import index_to_letter, show_options
from .references import listed_answers, untagged
from .responses import begun_reply, implicit_prompt, read_responses
from .shard import Shard
from .sources import media_sources
from .swift import fill_objects, swift_query
from .tempcompass import tempcompass
from .unused import name_unused
from .video_holmes import video_holmes
from .video_mme import video_mme
from .video_r1 import video_r1
from .vlmevalkit import vlmevalkit

_TRAINERS = (swift_query, implicit_prompt, video_r1)
_BENCHMARKS = (vlmevalkit, mmmu, mathvista, mvbench, video_mme, video_holmes, tempcompass)
# Rewards look these up by name, so they are there in lower case however the file spells them.
_REWARD_COLUMNS = {
    *("prompt", "messages", "conversations", "problem", "question"),
    *("answer", "solution", "ground_truth", "options", "id", "problem_id", "problem_type", "data_type", "data_source"),
    *("reward_model", "extra_info", "ability", "objects", "accu_reward_method", "width", "height"),
}


def to_sample(fields: Fields, shard: Shard) -> Sample:
    """Read one record, and check that the files it names exist."""
    for trainer in _TRAINERS:
        trainer(fields)
    for benchmark in _BENCHMARKS:
        benchmark(fields, shard)
    chat = _chat(fields)
    prompt_field, prompt = fields.find("prompt")
    answer_field, answer = fields.find("answer")
    options = show_options(chat, fields, untagged(answer))

    images, videos, media_fields = media_sources(fields, chat, shard.media)
    fields.used |= media_fields
    if isinstance(objects := fields.get("objects"), Mapping):
        fill_objects(chat, objects, images, shard.media)
    if prompt_field == "conversations" and videos and not images and not chat.count("video"):
        for part in chat.parts("image"):  # LLaVA uses <image> for a video too
            part["type"] = "video"
    images = place_numbered(chat, images, fields)

    media_names = {*fields.columns.fields["images"], *fields.columns.fields["videos"], *fields.media_columns}
    columns = _columns(fields, media_names)
    begun = begun_reply(fields, chat.reply, shard.continue_final_message)
    if (
        answer_field is None
        and holds_value(chat.reply.content)
        and not begun
        and "answer" not in fields.columns.mapping
    ):
        answer_field, answer = "solution", chat.reply.content
        columns["solution"] = answer
    answer = untagged(answer) if answer_field == "solution" else answer
    answer = index_to_letter(answer, options, shard.answer_index_base, fields)
    is_plain = isinstance(prompt, str) and prompt_field == "prompt"
    sample = Sample(
        messages=chat.messages,
        images=images,
        image_options={index: keys for index, source in enumerate(images) if (keys := image_options(source))},
        videos=videos,
        columns=columns,
        options=options,
        responses=read_responses(fields, chat.reply, begun),
        plain_text=is_plain and not (media_fields or any(map(fields.has, media_names))),
    )
    sample.crop = _crop(fields, shard) if images else None
    name_unused(fields, sample)
    chat.place({"image": len(images), "video": len(videos)})
    sample.images = [shard.media.image(source) for source in images]
    if begun and shard.continue_final_message:
        sample.messages.append({"role": "assistant", "content": [{"type": "text", "text": begun}]})
    sample.answer = _reference(answer, shard)
    answers = [each for each in as_list(answer) if isinstance(each, str)]
    check_texts(
        " ".join(part["text"] for part in chat.parts("text")), answers, [each.text for each in sample.responses]
    )
    return sample


def _chat(fields: Fields) -> Chat:
    """The prompt, with its system turn and its hint."""
    name, prompt = fields.find("prompt")
    if name is None or (isinstance(prompt, str) and not prompt.strip()):
        raise RecordError(
            f"it has no prompt. Put one in {' or '.join(fields.columns.fields['prompt'])}, or map your own column with "
            f"--data.columns '{{prompt: NAME}}'; it has {', '.join(map(str, fields.record))[:300]}."
        )
    # With a kind of media turned off, its mark is only text.
    marks = tuple(kind for kind in ("image", "video") if fields.columns.fields[f"{kind}s"])
    chat = Chat.read(prompt, ("image", "video") if name == "conversations" and fields.find("videos")[0] else marks)
    if isinstance(system := fields.find("system")[1], str) and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": chat.parts_of(system)})
        fields.used.add(str(fields.find("system")[0]))
    name, hint = fields.find("hint")
    if hint is not None and (text := "\n".join(map(as_text, as_list(hint))).strip()):
        if not chat.last_question().startswith(f"Hint: {text}"):
            chat.precede_question(f"Hint: {text}\n")
        fields.used.add(str(name))
    return chat


def _crop(fields: Fields, shard: Shard) -> Any:
    """A box, or an image with its path made absolute. Only a teacher reads it, and says if it is neither."""
    name, crop = fields.find("crop")
    fields.used.add(str(name))
    with suppress(RecordError):
        return shard.media.image(crop[0] if isinstance(crop, list) and len(crop) == 1 else crop)
    return crop


def _columns(fields: Fields, media_names: set[str]) -> dict[str, Any]:
    columns = {name: value for name, value in fields.record.items() if fold(name) not in media_names}
    for name in (_REWARD_COLUMNS & fields.spellings.keys()) - columns.keys() - media_names:
        columns[name] = fields.get(name)
    return columns | {name: value for name, value in fields.added.items() if fold(name) not in fields.spellings}


def _reference(answer: Any, shard: Shard) -> str | None:
    if shard.file.suffix in (".csv", ".tsv"):  # its reader has looked for a spreadsheet's errors
        answer = listed_answers(answer)
    elif isinstance(answer, str) and SPREADSHEET_ERROR.fullmatch(answer):
        warn_once(f"A record's answer is {answer}, a spreadsheet's error. Unless that is the right answer, correct it.")
    return None if answer is None else as_text(answer)
