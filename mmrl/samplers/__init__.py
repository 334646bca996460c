"""Samplers generate a group of completions for each prompt."""

from mmrl.samplers.base import Sampler
from mmrl.samplers.em_inf import EMInfSampler
from mmrl.samplers.native import NativeSampler
from mmrl.samplers.vllm.server import VLLMServerSampler
from mmrl.samplers.vllm.shared import VLLMSampler
from mmrl.samplers.vllm.worker import VLLMWorker

__all__ = ["EMInfSampler", "NativeSampler", "Sampler", "VLLMSampler", "VLLMServerSampler", "VLLMWorker"]
