"""The INT8 Schedule node."""

from comfy_api.latest import io

from .host import CATEGORY, with_lasting_panel
from .patching import ScheduleLink
from .schedules.schedule import describe, parse_schedule


class Int8Schedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = io.Schema(
            node_id="Int8Schedule",
            display_name="INT8 Schedule",
            category=CATEGORY,
            description="Makes per-timestep scales for INT8 Attention from a list of numbers or a pasted profile.",
            inputs=[
                io.String.Input(
                    "scales",
                    default="1.0",
                    multiline=True,
                    dynamic_prompts=False,  # it would take a profile's braces for wildcards
                    tooltip="One number, or a list that spans the whole denoising range from noise to image. "
                    "1 is K's measured range, and less clips it. A profile from INT8 Calibrate can be pasted here too.",
                )
            ],
            outputs=[ScheduleLink.Output(display_name="schedule", tooltip="For INT8 Attention's schedule input.")],
        )
        return with_lasting_panel(schema)

    @classmethod
    def validate_inputs(cls, scales: str | None = None) -> bool | str:
        try:
            if scales is not None:  # None when it comes over a link
                parse_schedule(str(scales))
        except ValueError as error:
            return str(error).removeprefix("scales: ")  # ComfyUI names the input
        return True

    @classmethod
    def execute(cls, scales: str) -> io.NodeOutput:
        schedule = parse_schedule(scales)
        return io.NodeOutput(schedule, ui={"int8_schedule": [describe(schedule)]})
