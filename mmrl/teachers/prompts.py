"""A teacher's own view of a record's media. It is made from their source, in the loader workers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import ceil, floor, isfinite
from numbers import Real
from typing import Any

from PIL.Image import Image

from mmrl.policy.adapters import Adapter
from mmrl.policy.preparer import Preparer
from mmrl.records.clip import Clip
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.teachers.teacher import Teacher
from mmrl.utils.errors import RecordError, require


def view_of(teacher: Teacher) -> str | None:
    """The same for teachers whose prompts differ in their hints at most. None is the policy's own prompt."""
    own = ("model_name", "revision", "processor_kwargs", "chat_template_kwargs", "crop", "num_frames", "max_pixels")
    settings = [getattr(teacher, name) or None for name in own]
    return repr(settings) if any(settings) else None


def crop_of(sample: Sample) -> Any:
    """A box, an image, or None."""
    crop = sample.columns.get("crop") if sample.crop is None else sample.crop
    return None if not sample.images or (isinstance(crop, str | list) and not crop) else crop


def reader_for(teacher: Teacher, reader: Any) -> Any:
    """The DataModule's reader of videos, with the teacher's settings."""
    reader = replace(reader, max_pixels=teacher.max_pixels or reader.max_pixels)
    return replace(reader, num_frames=teacher.num_frames, fps=None, max_frames=None) if teacher.num_frames else reader


@dataclass
class TeachingPreparer(Preparer):
    """Also prepares each teacher's prompt.

    Attributes:
        teachers: Those of the run.
        adapters: For each of their views, what prepares it.
    """

    teachers: Sequence[Teacher] = ()
    adapters: dict[str, Adapter] = field(default_factory=dict)

    def _prompt(self, sample: Sample, images: Sequence[Image], clips: Sequence[Clip]) -> Prompt:
        prompt = super()._prompt(sample, images, clips)
        members = [teacher.member_for(sample) for teacher in self.teachers]
        for view, member in {view_of(each): each for each in members}.items():
            if view and not (member.crop and crop_of(sample) is None):
                prompt.for_teachers[view] = self._prepare(member, self.adapters[view], sample, images, clips)
        return prompt

    def _prepare(
        self, teacher: Teacher, adapter: Adapter, sample: Sample, images: Sequence[Image], clips: Sequence[Clip]
    ) -> Prompt:
        try:
            if teacher.crop:
                images = [self._cropped(images[0], crop_of(sample)), *images[1:]]
                sample = replace(sample, image_options={i: keys for i, keys in sample.image_options.items() if i})
            if clips and (teacher.num_frames or teacher.max_pixels):
                clips = self._read_again(teacher, sample)
            return replace(adapter.prepare(sample, images, clips, self.qwen_vl_utils), previews=[])
        except RecordError as error:
            cause = str(error).removeprefix(f"{sample.where}: ")
            raise RecordError(f"{sample.where}: for the teacher, {cause}") from None

    def _cropped(self, image: Image, crop: Any) -> Image:
        if isinstance(crop, str) and crop.lstrip().startswith("["):  # as a table holds a list
            with suppress(ValueError):
                crop = json.loads(crop)
        if isinstance(crop, list | tuple) and len(crop) == 1:
            crop = crop[0]
        if not isinstance(crop, list | tuple | Real):
            require(isinstance(crop, Image) or bool(self.read_image), "Give a crop as a box or a PIL image.")
            return self.read_image(crop) if self.read_image else crop
        box: Any = crop if isinstance(crop, list | tuple) else ()
        if len(box) == 4 and all(isinstance(each, Real) and isfinite(each) for each in box):
            scale = image.size * 2 if max(box) <= 1 else (1,) * 4
            x1, y1, x2, y2 = (value * side for value, side in zip(box, scale, strict=True))
            if 0 <= x1 < x2 <= image.width + 1 and 0 <= y1 < y2 <= image.height + 1:
                return image.crop((floor(x1), floor(y1), min(ceil(x2), image.width), min(ceil(y2), image.height)))
        raise RecordError(
            f"its crop {crop!r:.80} is no box within its image of {image.width} x {image.height}. Give one image, or "
            "[x1, y1, x2, y2] in pixels or from 0 to 1."
        )

    def _read_again(self, teacher: Teacher, sample: Sample) -> list[Clip]:
        require(
            self.clip_reader is not None,
            "The teacher's num_frames and max_pixels read each video again from its source. Use VideoDataModule.",
        )
        reader = reader_for(teacher, self.clip_reader)
        return [reader(source) for source in sample.videos]
