"""Int8Benchmark: check and time the kernel beside ComfyUI's attention backends, with no model file."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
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
from ..bench.results import Kind, Results, Row, Verdict
from ..bench.runner import Benchmark
from ..bench.shapes import Shape, select
from ..kernel.runtime.speed_rule import describe_rule, forget_rule
from .host import CATEGORY, advanced
from .patching import stock_backends
from .verdict import cannot_run, judge, send_report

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
                io.Boolean.Input(
                    "measure_rule_again",
                    default=False,
                    optional=True,
                    tooltip="Forgets which calls INT8 was found faster on, and measures that again. "
                    "A seed may then give a slightly different picture.",
                ),
            ],
            outputs=[
                io.String.Output("report", tooltip="The verdict and every figure, as Markdown."),
                io.String.Output("json", tooltip="The verdict and the figures, as versioned JSON."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> float:
        return float("nan")  # Never equal to itself, so every queue measures again.

    @classmethod
    def execute(
        cls, shapes: str, dtype: str, seconds: int, custom_shape: str = "", measure_rule_again: bool = False
    ) -> io.NodeOutput:
        name = custom_shape.strip() or shapes
        chosen = select(COMMON if name == "common" else [name])
        device = model_management.get_torch_device()
        results = Results(describe_machine(device, kernel) | {"ComfyUI": comfyui_version}, STOCK)
        try:
            results.machine["kernel"] = kernel.kernel_name(device)
        except kernel.KernelUnavailable as reason:
            _show_arithmetic(results, device, chosen[0], dtype)
            return _output(results, cannot_run(device, str(reason)))
        results.baseline = _backend_in_use()
        model_management.free_memory(MEMORY_NEEDED * max(shape.query_bytes for shape in chosen), device)
        if dtype == "bf16" and torch.cuda.get_device_properties(device).major < 8:
            dtype = "fp16"  # stock attention would be timed in a type that no model uses on this card
            results.notes.append("This card has no fast bf16, so fp16 was measured.")
        _run(results, device, chosen, dtype, seconds)
        _note_rule(results, device, chosen, dtype, measure_rule_again)
        is_taken = partial(_is_taken, device, DTYPES[dtype])
        return _output(results, judge(results, chosen, is_taken, _check_untimed(device, dtype, results)))


def _run(results: Results, device: torch.device, shapes: list[Shape], dtype: str, seconds: float) -> None:
    ours = variants(kernel, kernel.PRECISIONS)
    benchmark = Benchmark(device, ours, _backends(results), shapes, [dtype], seconds=seconds)
    benchmark.fall_back(results)
    bar = ProgressBar(PROGRESS_STEPS)

    def progress(share: float, _: str) -> None:
        model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(share * PROGRESS_STEPS))

    list(benchmark.run(results, progress))


def _show_arithmetic(results: Results, device: torch.device, shape: Shape, dtype: str) -> None:
    """The reference's error says what INT8 would cost, and passes nothing on this machine."""
    _run(results, device, [shape], dtype, math.inf)
    for cell in (cell for row in results.rows for cell in row.cells if cell.status == "PASS"):
        cell.status, cell.detail = "SKIP", "only its arithmetic was run, on the CPU"


def _note_rule(results: Results, device: torch.device, shapes: list[Shape], dtype: str, again: bool) -> None:
    if again:
        try:
            forget_rule(device)
        except OSError as error:
            results.notes.append(f"The stored speed rule could not be deleted ({error.strerror}), so it still holds.")
    for head_dim in sorted({shape.head_dim for shape in shapes}):
        for precision in kernel.PRECISIONS:
            model_management.throw_exception_if_processing_interrupted()
            rule = describe_rule(device, DTYPES[dtype], head_dim, precision, stock_backends())
            results.notes.append(f"The speed rule for {precision}, with heads of {head_dim}: {rule}.")


def _check_untimed(device: torch.device, dtype: str, results: Results) -> dict[str, str]:
    """The faults of the variants that no table has."""
    faults = {}
    for name in doctor.OTHER_VARIANTS:
        try:
            doctor.check_other_variant(name, device, DTYPES[dtype])
            results.notes.append(f"The self-check of {name} passed.")
        except (kernel.KernelUnavailable, RuntimeError) as reason:
            faults[name] = describe(reason)
    return faults


def _is_taken(device: torch.device, dtype: torch.dtype, shape: Shape) -> bool:
    sizes = (shape.batch, shape.heads, shape.queries, shape.keys, shape.head_dim)
    return kernel.is_faster(device, *sizes, "fast", dtype=dtype, backends=stock_backends())


def _output(results: Results, verdict: Verdict) -> io.NodeOutput:
    """The panel, the Markdown and the JSON, all with the one verdict."""
    timed = verdict.outcome != "cannot run"
    # A message about NVRTC names torch's folder, and with it perhaps the user.
    report = _markdown(results, verdict, timed).replace(str(PACKAGES), PACKAGES.name)
    stored = replace(results, verdict=verdict).to_json().replace(json.dumps(str(PACKAGES))[1:-1], PACKAGES.name)
    panel = {
        **asdict(verdict),
        "machine": tables.heading(results),
        "tables": [asdict(_table(row, results.baseline, timed)) for row in results.rows],
        "notes": [*tables.notes(results), f"To help tune this card: {send_report()}"] if timed else [],
        "markdown": report,
        "json": stored,
    }
    return io.NodeOutput(report, stored, ui={"int8_benchmark": [panel]})


def _table(row: Row, baseline: str, timed: bool) -> tables.Table:
    table = tables.shape_table(row, baseline, tables.BRIEF if timed else ["Error"])
    return table if timed else replace(table, title=f"The same arithmetic on the CPU: {table.title}", highlight=[])


def _markdown(results: Results, verdict: Verdict, timed: bool) -> str:
    """A card report: enough to support a card that we do not have, and no path or name of the user's."""
    facts = {**results.machine, "attention in use": _backend_in_use()}
    listed = "\n".join(f"- {name}: {value}" for name, value in facts.items())
    opening = "\n\n".join([f"**{verdict.title}.**", *verdict.advice, listed])
    shown = tables.overview(results) + [tables.shape_table(row, results.baseline, tables.FULL) for row in results.rows]
    return tables.document("INT8 Attention card report", opening, tables.notes(results) * timed, shown * timed)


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
