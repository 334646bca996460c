"""Video-Holmes, and other tables of questions that name their video by ``video ID`` alone."""

from .fields import Fields
from .shard import Shard


def video_holmes(fields: Fields, shard: Shard) -> None:
    """The file is the id with a suffix."""
    video = fields.get("video_id")
    if video is not None and fields.find("prompt")[0] == "question" and fields.has_only_text():
        fields.provide("videos", "video_id", str(video))
        fields.fall_back("id", "question_id", fields.get("question_id"))
