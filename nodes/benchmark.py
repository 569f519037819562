"""Int8Benchmark: check and time the kernel beside ComfyUI's attention backends, with no model file."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
from comfy import model_management
from comfy.ldm.modules import attention as comfy_attention
from comfy.utils import ProgressBar
from comfy_api.latest import io
from comfyui_version import __version__ as comfyui_version
from torch import Tensor

from .. import kernel
from ..bench import doctor, tables
from ..bench.contenders import Contender, Unsupported, describe, variants
from ..bench.machine import describe_machine
from ..bench.problem import DTYPES
from ..bench.results import Kind, Results
from ..bench.runner import Benchmark
from ..bench.shapes import Shape, select
from .host import CATEGORY, advanced
from .patching import stock_backends
from .verdict import Verdict, cannot_run, judge

FAMILIES = ["sd15", "sdxl", "sd35", "sana", "flux", "flux2", "qwen-image", "z-image", "wan", "hunyuan-video", "ltx"]
COMMON = ["flux", "wan-480p", "qwen-image", "ltx", "sdxl-4k"]
STOCK = "pytorch"
BACKENDS: dict[str, Kind] = {
    STOCK: "dense",
    "comfy_kitchen_int8": "dense",
    "sage": "dense",
    "flash": "dense",
    "xformers": "dense",
    "sage3": "approximate",
}
# The inputs, an output and the hungriest backend's scratch, in sizes of Q.
MEMORY_NEEDED = 9
PROGRESS_STEPS = 1000
PACKAGES = Path(torch.__file__).resolve().parents[1]


class Int8Benchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Int8Benchmark",
            display_name="INT8 Benchmark",
            category=CATEGORY,
            description="Says whether INT8 works on your card, how much faster it is and what to set. Needs no model.",
            is_output_node=True,
            inputs=[
                io.Combo.Input(
                    "shapes",
                    options=[*FAMILIES, "smoke", "image", "video", "long", "common"],
                    default="flux",
                    tooltip="The model, or group of models, whose attention shapes are run on random numbers.",
                ),
                io.Combo.Input(
                    "dtype",
                    options=list(DTYPES),
                    default="bf16",
                    tooltip="The type that your model computes in. RTX 20 cards are always measured in fp16.",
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
                io.String.Output("report", tooltip="The verdict and every figure, as Markdown."),
                io.String.Output("json", tooltip="The figures as versioned JSON."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> float:
        return float("nan")  # Never equal to itself, so every queue measures again.

    @classmethod
    def execute(cls, shapes: str, dtype: str, seconds: int, custom_shape: str = "") -> io.NodeOutput:
        name = custom_shape.strip() or shapes
        chosen = select(COMMON if name == "common" else [name])
        device = model_management.get_torch_device()
        results = Results(describe_machine(device, kernel) | {"ComfyUI": comfyui_version}, STOCK)
        try:
            results.machine["kernel"], refusal = kernel.kernel_name(device), None
        except kernel.KernelUnavailable as reason:
            refusal = cannot_run(device, str(reason))
        else:
            results.baseline = _backend_in_use()
            model_management.free_memory(MEMORY_NEEDED * max(shape.query_bytes for shape in chosen), device)
            if dtype == "bf16" and torch.cuda.get_device_properties(device).major < 8:
                dtype = "fp16"  # stock attention would be timed in a type that no model uses on this card
                results.notes.append("This card has no fast bf16, so fp16 was measured.")
        ours = variants(kernel, kernel.PRECISIONS)
        benchmark = Benchmark(
            device, ours, _backends(results), chosen[: 1 if refusal else None], [dtype], seconds=seconds
        )
        benchmark.fall_back(results)
        bar = ProgressBar(PROGRESS_STEPS)

        def progress(share: float, _: str) -> None:
            model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(round(share * PROGRESS_STEPS))

        list(benchmark.run(results, progress))
        verdict = refusal or judge(
            results, lambda shape: _is_taken(device, shape), _check_untimed(device, dtype, results)
        )
        shown = [_table(results, index, timed=not refusal) for index in range(len(results.rows))]
        # A message about NVRTC names torch's folder, and with it perhaps the user.
        report = _markdown(verdict, results, timed=not refusal).replace(str(PACKAGES), PACKAGES.name)
        stored = results.to_json()
        panel = {
            **asdict(verdict),
            "machine": tables.heading(results),
            "tables": [asdict(table) for table in shown],
            "notes": [] if refusal else tables.notes(results),
            "markdown": report,
            "json": stored,
        }
        return io.NodeOutput(report, stored, ui={"int8_benchmark": [panel]})


def _check_untimed(device: torch.device, dtype: str, results: Results) -> dict[str, str]:
    """The faults of the variants that no table has."""
    faults = {}
    for name in doctor.OTHER_VARIANTS:
        try:
            doctor.check_other_variant(name, device, DTYPES[dtype])
        except kernel.KernelUnavailable as reason:
            faults[name] = describe(reason)
        results.notes.append(f"The self-check of {name} {f'failed: {faults[name]}' if name in faults else 'passed.'}")
    return faults


def _is_taken(device: torch.device, shape: Shape) -> bool:
    sizes = (shape.batch, shape.heads, shape.queries, shape.keys, shape.head_dim)
    return kernel.is_faster(device, *sizes, "fast", backends=stock_backends())


def _table(results: Results, index: int, timed: bool) -> tables.Table:
    table = tables.shape_table(results.rows[index], results.baseline, tables.BRIEF if timed else ["Error"])
    return table if timed else replace(table, title=f"The same arithmetic on the CPU: {table.title}", highlight=[])


def _markdown(verdict: Verdict, results: Results, timed: bool) -> str:
    """A card report: enough to support a card that we do not have, and no path or name of the user's."""
    facts = {**results.machine, "attention in use": _backend_in_use()}
    parts = ["# INT8 Attention card report", f"**{verdict.title}.**", *verdict.advice]
    parts.append("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    return "\n\n".join([*parts, f"#{tables.markdown(results)}"] if timed else parts)


def _backend_in_use() -> str:
    """The one that ComfyUI chose at its start, from its flags and the installed packages."""
    registered = comfy_attention.REGISTERED_ATTENTION_FUNCTIONS.items()
    return next((name for name, function in registered if function is comfy_attention.optimized_attention), STOCK)


def _backends(results: Results) -> list[Contender]:
    found = []
    for name in dict.fromkeys([results.baseline, *BACKENDS]):
        if function := comfy_attention.get_attention_function(name, None):
            found.append(_contender(name, BACKENDS.get(name, "dense"), function))
        else:
            results.absent[name] = "ComfyUI has not loaded this backend"
    return found


def _contender(name: str, kind: Kind, function: Callable[..., Tensor]) -> Contender:
    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if causal:
            raise Unsupported("ComfyUI's backends have no causal mode")
        return function(q, k, v, q.shape[1], skip_reshape=True, skip_output_reshape=True)

    return Contender(name, kind, attention)
