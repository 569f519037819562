"""The INT8 Attention node."""

from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from .. import kernel
from ..kernel import PRECISIONS, TOLERANCES
from ..kernel.policy import DEFAULT_MAX_ERROR, Settings
from ..kernel.policy.block_list import BlockList
from .host import CATEGORY, advanced
from .limits import read_limits
from .patching import ScheduleLink, engine_input, min_tokens_input, stock_backends
from .sampling.hook import KEY
from .sampling.patch import Patch
from .sampling.sites import NoiseSettings
from .schedules.profile import ModelId, Profile
from .schedules.schedule import Schedule


class Int8Attention(io.ComfyNode):
    kernel = kernel  # how other packs reach it: ComfyUI names our package after its folder

    @classmethod
    def define_schema(cls) -> io.Schema:
        fraction: dict[str, Any] = {"min": 0.0, "max": 1.0, "step": 0.001, "optional": True}
        return io.Schema(
            node_id="Int8Attention",
            display_name="INT8 Attention",
            category=CATEGORY,
            description="Runs the model's attention on a CUDA INT8 kernel. Calls that it declines run as before.",
            inputs=[
                io.Model.Input("model", tooltip="The diffusion model. The node can stand anywhere among its patches."),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default="fast",
                    tooltip='"fast" does both of attention\'s products in 8 bits. '
                    '"accurate" keeps the second in 16 bits, for less error at less speed.',
                ),
                min_tokens_input(),
                engine_input(),
                io.Float.Input(
                    "start_percent",
                    default=0.0,
                    tooltip="INT8 starts at this point of the denoising range. Earlier steps use stock attention.",
                    **fraction,
                ),
                io.Float.Input(
                    "end_percent",
                    default=1.0,
                    tooltip="INT8 ends at this point of the denoising range. Later steps use stock attention.",
                    **fraction,
                ),
                io.String.Input(
                    "exact_blocks",
                    default="",
                    optional=True,
                    tooltip='Blocks that run on PyTorch\'s 16-bit attention, such as "0, 1, 38-39". '
                    "They count from 0 in the order that they run, and -1 is the last.",
                ),
                io.Float.Input(
                    "max_error",
                    default=DEFAULT_MAX_ERROR,
                    tooltip="A layer whose measured error in any head is over this (relative L2; 0.1 is 10%) moves to "
                    '"accurate", then to PyTorch\'s attention, and its result is not used. 0 turns the guard off. '
                    "From 0.1 up, the error that sparsity may add comes on top.",
                    **fraction,
                ),
                io.Boolean.Input(
                    "timestep_scales",
                    default=False,
                    optional=True,
                    tooltip="Apply the connected schedule. A scale below 1 quantizes K more finely "
                    "but clips its outliers, which rarely helps unless it was calibrated.",
                ),
                ScheduleLink.Input(
                    "schedule",
                    optional=True,
                    tooltip="From INT8 Schedule, INT8 Calibrate or INT8 Load Profile. Used when timestep_scales is on.",
                ),
                advanced(
                    io.Boolean.Input(
                        "include_exact_calls",
                        default=False,
                        optional=True,
                        tooltip="Also run the calls for which the model asks for exact attention, such as Wan's image "
                        "keys and all of SD 2 and Stable Audio. Keep the guard on with it.",
                    )
                ),
                io.Combo.Input(
                    "sparsity",
                    options=["off", *TOLERANCES],
                    default="off",
                    optional=True,
                    tooltip="For video: skips the parts of attention that matter least, wherever that is faster. "
                    '"aggressive" skips more than "balanced", and moves further from the stock picture.',
                ),
                advanced(
                    io.Float.Input(
                        "sparse_warm_up",
                        default=0.0,
                        tooltip='This first part of the denoising range skips nothing, and runs in "accurate". '
                        "It is rarely needed, since early steps get a tighter tolerance anyway.",
                        **fraction,
                    )
                ),
                advanced(
                    io.Float.Input(
                        "sparse_tolerance",
                        default=0.0,
                        tooltip="The error that skipping may add to a call, by an estimate (relative L2; 0.05 is 5%). "
                        "Early steps and short runs get less. 0 uses the value of the sparsity setting.",
                        **fraction,
                    )
                ),
                advanced(
                    io.Boolean.Input(
                        "profile_scales",
                        default=True,
                        optional=True,
                        tooltip="Off uses a calibrated profile's precisions, but keeps every scale at 1.",
                    )
                ),
                advanced(
                    io.Int.Input(
                        "dense_last_steps",
                        default=0,
                        min=0,
                        max=10000,
                        optional=True,
                        tooltip="With sparsity, this many last steps of the whole schedule skip nothing. "
                        "They stay in INT8.",
                    )
                ),
                advanced(
                    io.String.Input(
                        "dense_blocks",
                        default="",
                        optional=True,
                        tooltip='With sparsity, these blocks skip nothing, such as "0, -1". They stay in INT8.',
                    )
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with INT8 attention.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # the summary goes to this node's id, which is otherwise no part of the cache key
        )

    @classmethod
    def validate_inputs(cls, exact_blocks: str | None = None) -> bool | str:
        try:
            BlockList.parse(str(exact_blocks or ""))  # None when it comes over a link
        except ValueError as error:
            return str(error).removeprefix("exact_blocks: ")  # ComfyUI names the input itself
        return True

    @classmethod
    def execute(
        cls,
        model: Any,
        precision: str = "fast",
        min_tokens: int = 0,
        engine: str = "auto",
        start_percent: float = 0.0,
        end_percent: float = 1.0,
        exact_blocks: str = "",
        max_error: float = DEFAULT_MAX_ERROR,
        timestep_scales: bool = False,
        schedule: Schedule | None = None,
        include_exact_calls: bool = False,
        sparsity: str = "off",
        sparse_warm_up: float = 0.0,
        sparse_tolerance: float = 0.0,
        profile_scales: bool = True,
        dense_last_steps: int = 0,
        dense_blocks: str = "",
    ) -> io.NodeOutput:
        exact, dense, tolerance, warnings = read_limits(
            (start_percent, end_percent), exact_blocks, dense_blocks, sparsity, sparse_tolerance, dense_last_steps
        )
        if timestep_scales and schedule is None:
            warnings.append(
                "timestep_scales is on, but there is no schedule, so every scale is 1. "
                "Connect INT8 Schedule, INT8 Calibrate or INT8 Load Profile."
            )
        if schedule and not timestep_scales:
            schedule = None
            warnings.append("The schedule was not used, because timestep_scales is off.")
        if isinstance(schedule, Profile):
            schedule.check_model(ModelId.of(model.model))
        settings = Settings(
            precision,
            min_tokens,
            engine,
            max_error=max_error,
            include_exact_calls=include_exact_calls,
            tolerance=tolerance,
            stock_backends=stock_backends(),
        )
        by_noise = NoiseSettings(start_percent, end_percent, sparse_warm_up, dense_last_steps, schedule, profile_scales)
        earlier = model.wrappers.get(WrappersMP.OUTER_SAMPLE, {}).get(KEY, [])
        patch = Patch(cls.hidden.unique_id, settings, exact, dense, by_noise, warnings, earlier)
        clone = model.clone()
        clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, patch)
        return io.NodeOutput(clone)
