from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from .compare import DifferenceLink
from .comparison.visibility import Visibility
from .host import CATEGORY
from .provenance import checksum
from .step_timer import Timing
from .timing.hooks import RUNS, Timer
from .timing.report import Report


class Int8TimingReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8TimingReport",
            display_name="INT8 Timing Report",
            category=CATEGORY,
            description="Step times of the run that made a latent, and a verdict on it against a baseline.",
            inputs=[
                io.Latent.Input("latent", tooltip="The timed sampler's output."),
                # Optional, because bypassing the timer takes this link away.
                Timing.Input("timing", optional=True, tooltip="From the INT8 Step Timer on that sampler's model."),
                io.Latent.Input("baseline_latent", optional=True, tooltip="The output of a sampler to compare with."),
                Timing.Input(
                    "baseline_timing",
                    optional=True,
                    tooltip="From the baseline's timer. Leave it out if both samplers share one timer.",
                ),
                DifferenceLink.Input(
                    "difference",
                    optional=True,
                    tooltip="From INT8 Compare on the two pictures. Decode the samplers' latents, not this node's.",
                ),
            ],
            outputs=[
                io.Latent.Output(tooltip="The latent, unchanged."),
                io.String.Output(display_name="text", tooltip="The report as plain text."),
                io.String.Output(display_name="json", tooltip="Every figure and step time, as versioned JSON."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        latent: dict[str, Any],
        timing: Timer | None = None,
        baseline_latent: dict[str, Any] | None = None,
        baseline_timing: Timer | None = None,
        difference: Visibility | None = None,
    ) -> io.NodeOutput:
        context = get_executing_context()
        prompt_id = context.prompt_id if context else None

        def figures(timer: Timer | None, latent: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
            if not (timer and latent and (found := RUNS.behind(timer, latent["samples"], cls.hidden, name))):
                return None
            matched_by = "latent" if found[0].made == checksum(latent["samples"]) else "sampler"
            return {**found[0].result, "matched_by": matched_by, "replayed": found[0].prompt != prompt_id}

        runs = figures(timing, latent, "latent"), figures(baseline_timing or timing, baseline_latent, "baseline_latent")
        wants_baseline = bool(baseline_latent or baseline_timing)
        report = Report(runs[0], runs[1], wants_baseline, difference)
        # Next time ComfyUI may send this output again without asking us.
        run, baseline = (each and {**each, "replayed": True} for each in runs)
        panel = {**report.panel(), "if_replayed": Report(run, baseline, wants_baseline, difference).panel()}
        return io.NodeOutput(latent, report.text(), report.json(), ui={"int8_report": [panel]})
