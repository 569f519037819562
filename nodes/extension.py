"""The list of nodes that ComfyUI loads."""

from pathlib import Path

import folder_paths
from comfy_api.latest import ComfyExtension, io

from .. import kernel
from .attention import Int8Attention
from .benchmark import Int8Benchmark
from .calibrate import Int8Calibrate
from .calibrate_model import Int8CalibrateModel, Int8CalibrationResult
from .compare import Int8Compare
from .profiles import Int8LoadProfile, Int8SaveProfile
from .sampling.backend import register_backend
from .schedule import Int8Schedule
from .step_timer import Int8StepTimer
from .switch.handler import register_switch
from .switch.node import Int8Switch
from .timing_report import Int8TimingReport
from .wan_wrapper.node import Int8WanVideoWrapper

NODES: list[type[io.ComfyNode]] = [
    Int8Attention,
    Int8Schedule,
    Int8Calibrate,
    Int8CalibrateModel,
    Int8CalibrationResult,
    Int8SaveProfile,
    Int8LoadProfile,
    Int8StepTimer,
    Int8TimingReport,
    Int8Compare,
    Int8Benchmark,
    Int8WanVideoWrapper,
    Int8Switch,
]


class Int8AttentionExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        # Not in on_load, which ComfyUI 0.3.64 never calls. ComfyUI keeps "__" folders out of reach of its web API.
        kernel.set_cache_directory(Path(folder_paths.get_user_directory()) / "__int8_attention")
        register_backend()
        register_switch()
        return NODES
