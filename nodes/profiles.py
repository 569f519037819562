"""The nodes that save and load a profile."""

from collections.abc import Callable
from pathlib import Path

import folder_paths
from comfy_api.latest import io

from .host import CATEGORY, with_lasting_panel
from .patching import ScheduleLink
from .schedules import store
from .schedules.profile import Profile
from .schedules.schedule import Schedule, describe

SAVES = store.Saves()


def _roots() -> dict[str, Path]:
    return {"output": Path(folder_paths.get_output_directory()), "input": Path(folder_paths.get_input_directory())}


def _refusal(check: Callable[[], object]) -> bool | str:
    try:
        check()
    except (ValueError, OSError) as error:
        return str(error)
    return True


class Int8SaveProfile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8SaveProfile",
            display_name="INT8 Save Profile",
            category=CATEGORY,
            description=f"Saves a calibrated schedule as JSON in ComfyUI's output/{store.FOLDER} folder.",
            inputs=[
                # Optional, because bypassing the calibration takes this link away.
                ScheduleLink.Input("schedule", optional=True, tooltip="From a calibration."),
                io.String.Input(
                    "name", default="profile", tooltip="The file's name. A number is added, so nothing is overwritten."
                ),
            ],
            outputs=[io.String.Output(display_name="profile", tooltip="The JSON, which INT8 Schedule also reads.")],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        return name is None or _refusal(lambda: store.file_stem(str(name)))  # None when it comes over a link

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> int:
        return SAVES.count_lost()

    @classmethod
    def execute(cls, schedule: Schedule | None = None, name: str = "profile") -> io.NodeOutput:
        if schedule is None:
            panel = {"saved": False, "title": "Nothing was saved", "text": "No calibration reached this node."}
            return io.NodeOutput("", ui={"int8_saved": [panel]})
        if not isinstance(schedule, Profile):
            raise ValueError("Connect a calibration's schedule. A typed list of scales is saved with the workflow.")
        path = SAVES.save(schedule, _roots()["output"], name)
        panel = {"saved": True, "title": path.name, "text": f"Saved in output/{store.FOLDER}"}
        ui = {"text": [f"Saved {store.FOLDER}/{path.name}"], "int8_saved": [panel]}
        return io.NodeOutput(schedule.to_json(), ui=ui)


class Int8LoadProfile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = io.Schema(
            node_id="Int8LoadProfile",
            display_name="INT8 Load Profile",
            category=CATEGORY,
            description="Loads a calibrated schedule for INT8 Attention.",
            inputs=[
                io.Combo.Input(
                    "profile",
                    options=list(store.files(_roots())) or [store.NONE_YET],
                    tooltip=f"A file in ComfyUI's output/{store.FOLDER} or input/{store.FOLDER} folder.",
                )
            ],
            outputs=[ScheduleLink.Output(display_name="schedule", tooltip="For INT8 Attention's schedule input.")],
        )
        return with_lasting_panel(schema)

    @classmethod
    def validate_inputs(cls, profile: str | None = None) -> bool | str:
        return profile is None or _refusal(lambda: store.load(_roots(), str(profile)))

    @classmethod
    def fingerprint_inputs(cls, profile: str) -> tuple[int, int] | None:
        path = store.files(_roots()).get(profile)
        return (path.stat().st_mtime_ns, path.stat().st_size) if path else None

    @classmethod
    def execute(cls, profile: str) -> io.NodeOutput:
        schedule = store.load(_roots(), profile)
        return io.NodeOutput(schedule, ui={"int8_schedule": [describe(schedule)]})
