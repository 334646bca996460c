"""Limits on one record, far above real use. Those on videos are with the video decoder."""

MAX_RECORD_BYTES = 2**26
MAX_NESTING = 64
MAX_PROMPT_CHARACTERS = 4_000_000
MAX_IMAGE_PIXELS = 150_000_000
MAX_DOWNLOAD_BYTES = 2**31
MAX_DOWNLOAD_SECONDS = 120.0

TOO_LARGE = f"this record is over the limit of {MAX_RECORD_BYTES >> 20} MiB. Keep its media in files, and give paths."
TOO_DEEP = f"this record is nested over the limit of {MAX_NESTING} levels. Flatten it."
