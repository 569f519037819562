"""Int8Benchmark: check and time the kernel beside ComfyUI's attention backends, with no model file."""

from collections.abc import Callable
from dataclasses import asdict

from comfy import model_management
from comfy.ldm.modules.attention import get_attention_function
from comfy.utils import ProgressBar
from comfy_api.latest import io
from torch import Tensor

from .. import kernel
from ..bench import tables
from ..bench.contenders import Contender, Unsupported, variants
from ..bench.machine import describe_machine
from ..bench.problem import DTYPES
from ..bench.results import Kind, Results, passed
from ..bench.runner import Benchmark
from ..bench.shapes import select
from .host import CATEGORY, advanced

FAMILIES = ["sd15", "sdxl", "sd35", "sana", "flux", "flux2", "qwen-image", "z-image", "wan", "hunyuan-video", "ltx"]
BASELINE = "pytorch"
BACKENDS: dict[str, Kind] = {
    BASELINE: "dense",
    "comfy_kitchen_int8": "dense",
    "sage": "dense",
    "flash": "dense",
    "xformers": "dense",
    "sage3": "approximate",
}
# The inputs, an output and the hungriest backend's scratch, in sizes of Q.
MEMORY_NEEDED = 9
PROGRESS_STEPS = 1000


class Int8Benchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Benchmark",
            display_name="INT8 Benchmark",
            category=CATEGORY,
            description="Checks and times the INT8 kernel beside ComfyUI's attention backends. Needs no model.",
            is_output_node=True,
            inputs=[
                io.Combo.Input(
                    "shapes",
                    options=[*FAMILIES, "smoke", "image", "video", "long"],
                    default="flux",
                    tooltip="The model, or group of models, whose attention shapes are run on random numbers.",
                ),
                io.Combo.Input(
                    "dtype",
                    options=list(DTYPES),
                    default="bf16",
                    tooltip="The type that your model computes in. RTX 20 cards use fp16.",
                ),
                io.Int.Input(
                    "seconds",
                    default=20,
                    min=1,
                    max=3600,
                    tooltip="Time budget. A short one means fewer timed rounds, then fewer shapes.",
                ),
                advanced(
                    io.String.Input(
                        "custom_shape",
                        default="",
                        optional=True,
                        tooltip="Runs in place of shapes: batch x heads x tokens x head dim, such as 1x24x4096x128.",
                    )
                ),
            ],
            outputs=[
                io.String.Output("report", tooltip="Every figure, as Markdown."),
                io.String.Output("json", tooltip="The same as versioned JSON."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> float:
        return float("nan")  # Never equal to itself, so every queue measures again.

    @classmethod
    def execute(cls, shapes: str, dtype: str, seconds: int, custom_shape: str = "") -> io.NodeOutput:
        chosen = select([custom_shape.strip() or shapes])
        device = model_management.get_torch_device()
        results = Results(describe_machine(device, kernel), BASELINE)
        ours = variants(kernel, kernel.PRECISIONS)
        benchmark = Benchmark(device, ours, _backends(results), chosen, [dtype], seconds=seconds)
        if not benchmark.fall_back(results):
            model_management.free_memory(MEMORY_NEEDED * max(shape.query_bytes for shape in chosen), device)
        bar = ProgressBar(PROGRESS_STEPS)

        def progress(share: float, _: str) -> None:
            model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(round(share * PROGRESS_STEPS))

        rows = list(benchmark.run(results, progress))
        report, stored = tables.markdown(results), results.to_json()
        panel = {
            "title": tables.heading(results),
            "passed": passed(rows),
            "tables": [asdict(tables.shape_table(row, BASELINE, tables.BRIEF)) for row in rows],
            "notes": tables.notes(results),
            "markdown": report,
            "json": stored,
        }
        return io.NodeOutput(report, stored, ui={"int8_benchmark": [panel]})


def _backends(results: Results) -> list[Contender]:
    found = []
    for name, kind in BACKENDS.items():
        if function := get_attention_function(name, None):
            found.append(_contender(name, kind, function))
        else:
            results.absent[name] = "ComfyUI has not loaded this backend"
    return found


def _contender(name: str, kind: Kind, function: Callable[..., Tensor]) -> Contender:
    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if causal:
            raise Unsupported("ComfyUI's backends have no causal mode")
        return function(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True)

    return Contender(name, kind, attention)
