"""MVBench: a file for each task, whose videos lie in the folder of the dataset that they came from."""

from pathlib import Path

from ..media.load_video import frames_in
from .fields import Fields, as_number
from .options import answer_is_text
from .shard import Shard

_FOLDERS = {
    "star/Charades_v1_480": ("action_sequence", "action_prediction", "object_interaction"),
    "clevrer/video_validation": (
        *("object_existence", "moving_direction", "moving_count", "moving_attribute", "counterfactual_inference"),
    ),
    "perception/videos": ("object_shuffle", "action_count", "state_change", "character_order"),
    "ssv2_video": ("action_antonym",),
    "Moments_in_Time_Raw/videos": ("fine_grained_action",),
    "FunQA_test/test": ("unexpected_action",),
    "sta/sta_video": ("action_localization",),
    "scene_qa/video": ("scene_transition",),
    "nturgbd": ("fine_grained_pose",),
    "vlnqa": ("egocentric_navigation",),
    "tvqa/frames_fps3_hq": ("episodic_reasoning",),
}
_FOLDER_OF = {task: folder for folder, tasks in _FOLDERS.items() for task in tasks}
_FRAME_RATE = 3


def mvbench(fields: Fields, shard: Shard) -> None:
    """Its questions are about the stretch from ``start`` to ``end``, where a record has those."""
    name, video = fields.find("videos")
    if name != "video" or not isinstance(video, str) or not fields.has("candidates"):
        return
    answer_is_text(fields)
    if (task := shard.file.stem) in _FOLDER_OF:
        fields.added["task_type"] = task
    own = [_FOLDER_OF[task]] if task in _FOLDER_OF else list(_FOLDERS)
    path = shard.media.within([video], [f"{top}{each}" for each in own for top in ("", "video/", "video/data0613/")])
    start, end = (as_number(fields.get(each) if fields.is_spare(each) else None) for each in ("start", "end"))
    is_cut = isinstance(start, int | float) and isinstance(end, int | float) and str(fields.get("bound")) != "False"
    if path and is_cut and Path(path).is_dir():
        # Cut here, since qwen-vl-utils takes every frame of a list.
        fields.fall_back("frame_rate", "fps", _FRAME_RATE)
        rate = as_number(fields.find("frame_rate")[1])
        rate = rate if isinstance(rate, int | float) and rate > 0 else _FRAME_RATE
        frames = [str(frame) for index, frame in enumerate(frames_in(Path(path)), 1) if start <= index / rate <= end]
        fields.provide("videos", name, [frames], over_mapping=True)
        return
    fields.provide("videos", name, path or video, over_mapping=True)
    if is_cut:
        fields.fall_back("video_start", "start", start)
        fields.fall_back("video_end", "end", end)
