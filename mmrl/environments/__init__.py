"""Episodes of several turns: the tools that a model can call, and the environments that answer it."""

from mmrl.environments.base import Environment, Observation, Tool, ToolError
from mmrl.environments.bonuses import CuriosityBonus, FrameThinkerBonus, ToolCostBonus, ZoomBonus
from mmrl.environments.crop import CropImage
from mmrl.environments.frames import SampleFrames
from mmrl.environments.media import Media

__all__ = [
    "CropImage",
    "CuriosityBonus",
    "Environment",
    "FrameThinkerBonus",
    "Media",
    "Observation",
    "SampleFrames",
    "Tool",
    "ToolCostBonus",
    "ToolError",
    "ZoomBonus",
]
