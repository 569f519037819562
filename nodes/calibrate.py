"""The INT8 Calibrate node."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io

from nodes import common_ksampler  # ComfyUI's nodes.py

from ..kernel.policy import Settings
from .calibration.findings import Findings
from .calibration.heat_map import heat_map_data, heat_map_image
from .calibration.watching import Watch
from .host import CATEGORY, send
from .patching import ScheduleLink, engine_input, min_tokens_input, stock_backends

MAX_STEPS = 200
LIVE_LEVELS = 40  # the most rows of the map that is sent after each step


def error_budget_input() -> Any:
    return io.Float.Input(
        "error_budget",
        default=0.03,
        min=0.001,
        max=1.0,
        step=0.001,
        tooltip="The relative L2 error that a block's worst head may have (0.03 is 3%). "
        'Each block gets the first of "fast", "accurate" and stock attention that meets it.',
    )


def calibration_outputs() -> list[Any]:
    return [
        ScheduleLink.Output(display_name="schedule", tooltip="For INT8 Attention or INT8 Save Profile."),
        io.Image.Output(display_name="heat_map", tooltip="The error by block and noise level."),
        io.Latent.Output(display_name="latent", tooltip="The sampled latent, made with stock attention."),
    ]


def watch_settings(min_tokens: int, engine: str) -> Settings:
    return Settings(min_tokens=min_tokens, engine=engine, stock_backends=stock_backends())


def outputs_of(findings: Findings, error_budget: float, latent: dict[str, Any]) -> io.NodeOutput:
    profile = findings.profile(error_budget)
    warning = findings.obstacle and f"The profile lacks a sampler: {findings.obstacle}"
    panel = {**heat_map_data(profile), "profile": profile.to_json(), "warning": warning}
    return io.NodeOutput(profile, heat_map_image(profile), latent, ui={"int8_calibration": [panel]})


class Int8Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        same = "As on your KSampler."
        sampler = comfy.samplers.KSampler
        return io.Schema(
            node_id="Int8Calibrate",
            display_name="INT8 Calibrate",
            category=CATEGORY,
            description="Samples once with stock attention while measuring INT8's error, "
            "and finds each block's best scale and cheapest precision at each noise level.",
            inputs=[
                io.Model.Input("model", tooltip="The model to calibrate, with its LoRAs and other patches."),
                io.Conditioning.Input("positive", tooltip="A typical prompt."),
                io.Conditioning.Input("negative", tooltip=same),
                io.Latent.Input("latent_image", tooltip="A latent of the size that you usually sample."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=(1 << 64) - 1,
                    control_after_generate="fixed",
                    tooltip="Keep it fixed, or every queue calibrates again.",
                ),
                io.Int.Input("steps", default=20, min=1, max=MAX_STEPS, tooltip="Each step measures a noise level."),
                io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, tooltip=same),
                io.Combo.Input("sampler_name", options=sampler.SAMPLERS, default="euler", tooltip=same),
                io.Combo.Input("scheduler", options=sampler.SCHEDULERS, default="simple", tooltip=same),
                io.Float.Input("denoise", default=1.0, min=0.01, max=1.0, step=0.01, tooltip=same),
                error_budget_input(),
                min_tokens_input(),
                engine_input(),
            ],
            outputs=calibration_outputs(),
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        negative: Any,
        latent_image: dict[str, Any],
        seed: int,
        steps: int,
        cfg: float,
        sampler_name: str,
        scheduler: str,
        denoise: float,
        error_budget: float,
        min_tokens: int,
        engine: str,
    ) -> io.NodeOutput:
        latest: list[Findings] = []

        def show(findings: Findings) -> None:
            latest[:] = [findings]
            # With nothing to measure, this ends the run at its first step.
            send("calibration", cls.hidden.unique_id, heat_map_data(findings.profile(error_budget, LIVE_LEVELS)))

        watched = Watch(cls.hidden.unique_id, watch_settings(min_tokens, engine), show).attach(model)
        (latent,) = common_ksampler(
            watched, seed, steps, cfg, sampler_name, scheduler, positive, negative, latent_image, denoise
        )
        return outputs_of(latest[0], error_budget, latent)
