"""The pair of nodes that calibrate on any sampler: one patches the model, and one takes the result."""

from typing import Any

import torch
from comfy_api.latest import io

from .calibrate import calibration_outputs, error_budget_input, outputs_of, watch_settings
from .calibration.findings import Findings
from .calibration.watching import RUNS, Watch
from .host import CATEGORY, send
from .patching import engine_input, min_tokens_input

CalibrationLink = io.Custom("INT8_CALIBRATION")
NOT_WATCHED = (
    "No watched sampler made this latent. With denoise 0, nothing is sampled. Otherwise turn INT8 Calibrate Model on, "
    "and connect its model output to the sampler, and its calibration and the last sampler's latent to this node."
)


class Int8CalibrateModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8CalibrateModel",
            display_name="INT8 Calibrate Model",
            category=CATEGORY,
            description="Measures INT8's error while any samplers after it run with stock attention.",
            inputs=[
                io.Model.Input("model", tooltip="The model to calibrate, with its LoRAs and other patches."),
                min_tokens_input(),
                engine_input(),
            ],
            outputs=[
                io.Model.Output(tooltip="Connect to your samplers or guiders."),
                CalibrationLink.Output(display_name="calibration", tooltip="Connect to INT8 Calibration Result."),
            ],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # progress goes to this node's id, which is otherwise no part of the cache key
        )

    @classmethod
    def execute(cls, model: Any, min_tokens: int = 0, engine: str = "auto") -> io.NodeOutput:
        node = cls.hidden.unique_id

        def show(findings: Findings) -> None:
            problem = None if findings.can_make_profile() else findings.why_empty()
            send("watch", node, {"sigmas": findings.sigmas(), "problem": problem})

        watch = Watch(node, watch_settings(min_tokens, engine), show)
        return io.NodeOutput(watch.attach(model), watch)


class Int8CalibrationResult(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8CalibrationResult",
            display_name="INT8 Calibration Result",
            category=CATEGORY,
            description="Makes a profile from all that INT8 Calibrate Model measured on the way to a latent.",
            inputs=[
                io.Latent.Input("latent", tooltip="The output of the last sampler."),
                # Optional, because bypassing the other node takes this link away.
                CalibrationLink.Input("calibration", optional=True, tooltip="From INT8 Calibrate Model."),
                error_budget_input(),
            ],
            outputs=calibration_outputs(),
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, latent: dict[str, Any], error_budget: float, calibration: Watch | None = None) -> io.NodeOutput:
        runs = RUNS.behind(calibration, latent["samples"], cls.hidden, "latent") if calibration else []
        findings = Findings.total([run.result for run in runs]) if runs else None
        if findings and findings.can_make_profile():
            return outputs_of(findings, error_budget, latent)
        # The latent is on its way to a picture, so this is no error.
        panel = {"problem": findings.why_empty() if findings else NOT_WATCHED}
        return io.NodeOutput(None, torch.zeros(1, 64, 64, 3), latent, ui={"int8_calibration": [panel]})
