"""The INT8 Attention node."""

import logging
from functools import partial
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ..kernel import PRECISIONS
from .host import CATEGORY, send
from .patching import ScheduleLink, engine_input, min_tokens_input, pause_allocations, stock_is_flash, with_wrapper
from .routing.blocks import BlockList, listed_blocks
from .routing.noise import NoiseRange
from .routing.router import Router, Settings
from .routing.summary import summarize
from .schedules.profile import ModelId, Profile
from .schedules.schedule import Schedule

DEFAULT_MAX_ERROR = 0.1

logger = logging.getLogger(__name__)


class Int8Attention(io.ComfyNode):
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
                    tooltip='Blocks that stay on stock attention, such as "0, 1, 38-39". '
                    "They count from 0 in the order that they run, and -1 is the last.",
                ),
                io.Float.Input(
                    "max_error",
                    default=DEFAULT_MAX_ERROR,
                    tooltip="A layer whose measured error in any head is over this (relative L2; 0.1 is 10%) moves to "
                    '"accurate", then to stock attention, and its result is not used. 0 turns the guard off.',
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
            return str(error)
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
    ) -> io.NodeOutput:
        if start_percent > end_percent:
            raise ValueError(f"start_percent ({start_percent:g}) is after end_percent ({end_percent:g}).")
        if timestep_scales and schedule is None:
            raise ValueError(
                "timestep_scales is on, but there is no schedule. Connect INT8 Schedule, INT8 Calibrate or "
                "INT8 Load Profile to the schedule input, or turn timestep_scales off."
            )
        notes = []
        if schedule and not timestep_scales:
            schedule = None
            notes.append("The schedule was not used, because timestep_scales is off.")
        if isinstance(schedule, Profile):
            schedule.check_model(ModelId.of(model.model))
        blocks = BlockList.parse(exact_blocks)
        settings = Settings(precision, min_tokens, engine, start_percent, end_percent, blocks, max_error, schedule)
        return io.NodeOutput(with_wrapper(model, partial(_sample, settings, notes, cls.hidden.unique_id)))


def _sample(settings: Settings, notes: list[str], node_id: str, executor: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(comfy.model_management, "in_training", False):
        logger.warning("INT8 Attention: 0 calls run in INT8 while training, because gradients are needed.")
        return executor(*args, **kwargs)
    guider = executor.class_obj
    network = guider.model_patcher.model.diffusion_model
    router = Router(
        settings,
        NoiseRange(guider.model_patcher.get_model_object("model_sampling")),  # a later node may have changed the shift
        listed_blocks(network) if settings.exact_blocks.ranges else 0,
        own_backends=settings.windowed and _names_backends(network),
        stock_is_flash=stock_is_flash(),
        pause_allocations=pause_allocations,
    )
    router.notes += notes
    router.install(guider.model_options["transformer_options"])
    result = executor(*args, **kwargs)
    summary = summarize(router)
    level = logging.INFO if summary["level"] == "ok" else logging.WARNING
    logger.log(level, "INT8 Attention: %s", " ".join([summary["text"], *summary["notes"]]))
    send("summary", node_id, summary)
    return result


def _names_backends(network: Any) -> bool:
    """Whether the checkpoint chooses attention backends for its layers, as ComfyUI after 0.33 allows."""
    return any(type(module).__name__ == "ComfyAttention" and module.function for module in network.modules())
