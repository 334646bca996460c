"""Video-MME, whose files are named by ``videoID``. Its ``video_id`` is only a running number."""

from .fields import Fields
from .shard import Shard


def video_mme(fields: Fields, shard: Shard) -> None:
    """Subtitles are not read, which is the benchmark's setting without them."""
    if (video := fields.get("videoid")) is not None and fields.has_only_text():
        fields.provide("videos", "videoid", str(video))
        fields.fall_back("id", "question_id", fields.get("question_id"))
