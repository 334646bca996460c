"""MathVista, whose answer is an option's text, or a number in a stated unit and precision."""

from collections.abc import Mapping

from .fields import Fields
from .options import answer_is_text
from .shard import Shard


def mathvista(fields: Fields, shard: Shard) -> None:
    """Its copy on the Hub has the authors' whole prompt in ``query``, and the image itself in ``decoded_image``."""
    name, question = fields.find("prompt")
    if not fields.has("pid") or not fields.has("choices") or not isinstance(question, str):
        return
    fields.fall_back("id", "pid", fields.get("pid"))
    if (image := fields.get("decoded_image")) is not None:
        fields.provide("images", "decoded_image", image)
    fields.media_columns.add("decoded_image")
    if isinstance(metadata := fields.get("metadata"), Mapping):
        fields.added |= metadata
        fields.used.add("metadata")
    if name == "question":
        fields.provide("prompt", name, fields.get("query") or question + _form(fields))
    answer_is_text(fields)


def _form(fields: Fields) -> str:
    """Without these a right answer could not match the reference."""
    unit, places = fields.get("unit"), str(fields.get("precision")).removesuffix(".0")
    is_rounded = places.isdecimal() and fields.get("choices") is None
    rounding = f"\nRound the answer to {places} decimal place{'s' * (places != '1')}." * is_rounded
    return f" (Unit: {unit})" * (unit is not None) + rounding
