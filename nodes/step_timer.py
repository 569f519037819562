from typing import Any

from comfy_api.latest import io

from .host import CATEGORY, advanced
from .timing.hooks import Timer, attach

Timing = io.Custom("INT8_TIMING")


class Int8StepTimer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8StepTimer",
            display_name="INT8 Step Timer",
            category=CATEGORY,
            description="Times each sampler step of a model, with or without INT8 Attention, and charts it live.",
            inputs=[
                io.Model.Input("model", tooltip="The model to time."),
                io.Boolean.Input(
                    "measure_every_run",
                    default=False,
                    optional=True,
                    tooltip="Sample again on every queue, even if nothing changed. "
                    "When off, ComfyUI may replay an earlier result, which is labelled so.",
                ),
                advanced(
                    io.Combo.Input(
                        "attention",
                        options=["share", "stages", "off"],
                        default="share",
                        optional=True,
                        tooltip="share: measure attention's share of the step. "
                        "stages: also split INT8 attention into quantization and main kernel, at a small cost. "
                        "off: time steps only and leave attention untouched.",
                    )
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="Connect to the sampler."),
                Timing.Output(display_name="timing", tooltip="Connect to INT8 Timing Report."),
            ],
            hidden=[io.Hidden.unique_id],
            # Puts the node's id in its cache key, so that the live chart finds the node after renumbering.
            not_idempotent=True,
        )

    @classmethod
    def fingerprint_inputs(cls, measure_every_run: bool | None = False, **_: Any) -> float:
        # NaN equals nothing, itself included. A linked switch arrives as None, and may be on.
        return 0.0 if measure_every_run is False else float("nan")

    @classmethod
    def execute(cls, model: Any, measure_every_run: bool = False, attention: str = "share") -> io.NodeOutput:
        timer = Timer(cls.hidden.unique_id, attention)
        return io.NodeOutput(attach(model, timer), timer)
