"""Loads a model's processor, and checks the settings that the user gave it."""

import inspect
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, ImageProcessingMixin, PreTrainedTokenizerBase
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from mmrl.policy.origin import Origin, PeftFolder
from mmrl.utils.errors import ConfigError, brief, require, suggestion

# Frames are sampled before the processor, so these settings would do nothing.
_FRAME_SETTINGS = ("do_sample_frames", "fps", "max_frames", "min_frames", "num_frames")
# Checkpoints that were saved with transformers of early 2025, such as Video-R1's, name these.
_REMOVED_IMAGE_PROCESSORS = ("Qwen2_5_VLImageProcessor", "Qwen2_5_VLImageProcessorFast")
# These would steer from_pretrained itself, and a checkpoint can hold processor_kwargs.
_LOADER_SETTINGS = re.compile(r"_.*|.*(trust|revision|^token$|prox|cache_dir|subfolder|auto_map|_file|_class).*")
# mmrl sets these itself, or transformers would take them as its own arguments.
_NOT_VARIABLES = ("add_generation_prompt", "chat_template", "continue_final_message", "messages", "tokenize")


def load_processor(origin: Origin, config: Any, reads_media: bool) -> Any:
    """The processor, or a text-only model's tokenizer. ``origin.processor`` comes to say where it is from."""
    settings = origin.processor_kwargs
    for name in settings:
        require(
            not _LOADER_SETTINGS.fullmatch(name),
            f"{name} is not a setting of the processor. Take it out of --model.processor_kwargs.",
        )
    if origin.processor is None:
        origin.processor = _saved_with_adapter(origin, reads_media)
    processor = origin.processor
    if processor is None or isinstance(processor, str):
        processor = _read(origin, config, reads_media)
    elif not reads_media:
        processor = getattr(processor, "tokenizer", processor)
    require(
        hasattr(processor, "image_processor") if reads_media else isinstance(processor, PreTrainedTokenizerBase),
        f"{origin.name!r} lacks {'an image processor' if reads_media else 'a tokenizer'}: its processor is a "
        f"{type(processor).__name__}. Save the whole processor with the model, or give it as --model.processor.",
    )
    require(
        bool(getattr(processor, "chat_template", None)),
        f"{origin.name!r} lacks a chat template. Use the model's instruction-tuned version, "
        "or give a template as chat_template in --model.processor_kwargs.",
    )
    _check_processor_kwargs(processor, settings)
    _check_template_kwargs(processor, origin.chat_template_kwargs)
    if "max_pixels" in _settings(getattr(processor, "image_processor", None)):
        _keep_pixel_limits(processor, settings)
    return processor


def _saved_with_adapter(origin: Origin, reads_media: bool) -> str | None:
    """The last PEFT folder that has a processor of its own."""
    files = ["processor_config.json", "preprocessor_config.json"] if reads_media else ["tokenizer_config.json"]
    folders = [each.name for each in reversed(origin.changes) if isinstance(each, PeftFolder)]
    return next((folder for folder in folders if any(Path(folder, name).is_file() for name in files)), None)


def _read(origin: Origin, config: Any, reads_media: bool) -> Any:
    name, revision = (origin.processor, None) if origin.processor else (origin.base, origin.revision)
    # A copy, since Qwen's processors write into the size that they are given.
    options = deepcopy(origin.processor_kwargs) | origin.hub_options | {"revision": revision}
    try:
        if not reads_media:
            return AutoTokenizer.from_pretrained(name, **options)
        if _image_processor_type(name, revision) not in _REMOVED_IMAGE_PROCESSORS:
            return AutoProcessor.from_pretrained(name, **options)
        # Given the config, which AutoProcessor does not hand on, each part falls back on this type of model's class.
        processor_class: Any = PROCESSOR_MAPPING[type(config)]
        return processor_class.from_pretrained(name, config=config, **options)
    except Exception as error:
        raise ConfigError(
            f"Cannot load the processor of {name!r} ({brief(error)}). Check --model.processor_kwargs, and that the "
            "processor's files were saved with the model, or give --model.processor."
        ) from error


def _image_processor_type(name: str, revision: str | None) -> str | None:
    try:
        return ImageProcessingMixin.get_image_processor_dict(name, revision=revision)[0].get("image_processor_type")
    except OSError:  # AutoProcessor says what is missing
        return None


def _settings(part: Any) -> set[str]:
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _keep_pixel_limits(processor: Any, given: Mapping[str, Any]) -> None:
    """Qwen2.5-VL's files hold min_pixels and max_pixels, which transformers would let override a given size."""
    size = given.get("size")
    if not isinstance(size, Mapping):
        return
    processor.tokenizer.init_kwargs.pop("size", None)  # it got the overridden one, and would hand it to every call
    for part in filter(None, (processor.image_processor, getattr(processor, "video_processor", None))):
        for edge, alias in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            pixels = given.get(alias) or size.get(edge) or part.size.get(edge)
            require(pixels is not None, f"size has no {edge}, a number of pixels. Add it in --model.processor_kwargs.")
            part.size[edge] = pixels


def _check_processor_kwargs(processor: Any, given: Mapping[str, Any]) -> None:
    """transformers accepts any keyword here and ignores those it does not know."""
    known = {"backend", "chat_template", *inspect.signature(type(processor)).parameters}
    for part in ("image_processor", "video_processor"):
        known |= _settings(getattr(processor, part, None))
    for name in given:
        require(
            name not in _FRAME_SETTINGS,
            f"{name} has no effect in --model.processor_kwargs. Choose frames with --data.num_frames or --data.fps.",
        )
        require(
            name in known,
            f"{type(processor).__name__} has no setting {name!r}.{suggestion(name, known)} "
            "Correct it or take it out of --model.processor_kwargs.",
        )


def _check_template_kwargs(processor: Any, given: Mapping[str, Any]) -> None:
    """A template ignores the variables that it does not read."""
    words = set(re.findall(r"\w+", str(processor.chat_template)))
    for name in given:
        require(name not in _NOT_VARIABLES, f"mmrl sets {name} itself. Take it out of --model.chat_template_kwargs.")
        require(
            name in words,
            f"The model's chat template never reads {name!r}.{suggestion(name, words)} "
            "Correct it or take it out of --model.chat_template_kwargs.",
        )
