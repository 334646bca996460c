"""TempCompass, whose questions list their own options."""

import re
from string import ascii_uppercase

from mmrl.records.options import listed_options

from .fields import Fields
from .shard import Shard

_CAPTION = re.compile(r"^(?:Option \d|(?:Sentence|Caption|Information) [A-Z]): *(.+)$", re.MULTILINE)


def tempcompass(fields: Fields, shard: Shard) -> None:
    """The reader gives a question its keys as ``video_id`` and ``dim``, which is how the Hub's copy has them."""
    question, category = fields.find("prompt")[1], fields.get("dim")
    if category is None or not isinstance(question, str) or not (fields.has("video_id") or fields.has("video")):
        return
    fields.added["category"] = category
    fields.listed = dict(zip(ascii_uppercase, _CAPTION.findall(question), strict=False)) or listed_options(question)
