"""A run and its baseline as JSON, as text, as Markdown and as the report panel's data."""

import json
from collections.abc import Callable
from typing import Any

from .caveats import caveats

Figures = dict[str, Any]
Table = dict[str, Any]  # "columns" and "rows" of ready-made text

NO_RUN = (
    "No timed run made the {}. If INT8 Step Timer is bypassed, turn it on. Connect its model output to the sampler, "
    "and its timing output and that sampler's latent to this node."
)


def duration(ms: float) -> str:
    return f"{ms / 1000:.2f} s" if ms >= 10_000 else f"{ms:.0f} ms" if ms >= 1000 else f"{ms:.1f} ms"


def gigabytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


# Label, the path to the value in a run, and its format.
ROWS: list[tuple[str, tuple[str, ...], Callable[[Any], str]]] = [
    ("Median step", ("statistics", "median_ms"), duration),
    ("Mean step", ("statistics", "mean_ms"), duration),
    ("P95 step", ("statistics", "p95_ms"), duration),
    ("Standard deviation", ("statistics", "std_ms"), duration),
    ("Speed", ("statistics", "steps_per_second"), "{:.3g} it/s".format),
    ("Warm-up (step 1)", ("statistics", "warmup_ms"), duration),
    ("All steps", ("statistics", "total_ms"), duration),
    ("Steps", ("step_ms",), lambda steps: str(len(steps))),
    ("Attention's share", ("attention", "share"), "{:.1%}".format),
    ("Attention per step", ("attention", "ms_per_step"), duration),
    ("Quantization per step", ("attention", "quantization_ms_per_step"), duration),
    ("Main kernel per step", ("attention", "kernel_ms_per_step"), duration),
    ("Peak VRAM", ("peak_vram_bytes",), gigabytes),
    ("INT8 calls", ("routing", "int8_calls"), str),
    ("Declined calls", ("routing", "declined_calls"), str),
]
# The median step hides the slower ones of a dense warm-up or a start_percent, and the faster ones of a step cache.
UNEVEN = 1.05
LABELS = {"baseline": "Baseline", "measured": "This run"}


def lookup(run: Figures, path: tuple[str, ...]) -> Any:
    value: Any = run
    for key in path:
        value = None if value is None else value[key]
    return value


def figures_table(runs: list[Figures]) -> Table:
    rows = []
    for label, path, text in ROWS:
        values = [lookup(run, path) for run in runs]
        if any(value is not None for value in values):
            rows.append([label, *("-" if value is None else text(value) for value in values)])
    return {"columns": ["", *(LABELS[run["role"]] for run in runs)], "rows": rows}


def calls_table(routing: Figures) -> Table:
    groups = [(f"INT8 {'sparse ' * group['sparse']}{group['precision']}", group) for group in routing["int8"]]
    groups += [(f"Declined: {group['reason']}", group) for group in routing["declined"]]
    rows = [[name, "x".join(map(str, group["shape"] or ["-"])), str(group["calls"])] for name, group in groups]
    return {"columns": ["Attention", "BxHxQxKxD", "Calls"], "rows": rows}


def run_notes(run: Figures) -> list[str]:
    notes = []
    if run["replayed"]:
        notes.append("replayed from ComfyUI's cache. Turn on measure_every_run on its timer to measure again.")
    if run["matched_by"] == "sampler":
        notes.append("the latent was changed after sampling, so this is its sampler's latest run.")
    if len(run["step_ms"]) == 1:
        notes.append("there was only one step, so the figures include warm-up.")
    if run["attention_mode"] != "off" and run["step_ms"] and not run["attention"]:
        notes.append("no attention call was seen. The model is compiled, or bypasses ComfyUI's attention hook.")
    if run["attention_mode"] == "stages" and run["attention"] and run["attention"]["kernel_ms_per_step"] is None:
        notes.append("no timed call ran on the CUDA kernel, so attention is not split into stages.")
    return [f"{LABELS[run['role']]}: {note}" for note in notes]


def text_table(table: Table) -> str:
    lines = [table["columns"], *table["rows"]]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines)


def markdown_table(table: Table) -> str:
    rule = [":--", *["--:"] * (len(table["columns"]) - 1)]
    lines = [table["columns"], rule, *table["rows"]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


class Report:
    """`run` or `baseline` is None where no timed run made the latent."""

    def __init__(self, run: Figures | None, baseline: Figures | None, wants_baseline: bool) -> None:
        self.runs: list[Figures] = []
        self.tables: list[Table] = []
        self.speedup: float | None = None
        self.caveats: list[str] = []
        self.title, self.subtitle = "No timing", ""
        if run is None:
            self.notes = [NO_RUN.format("latent")]
            return

        self.runs = [{"role": "baseline", **baseline}] if baseline else []
        self.runs.append({"role": "measured", **run})
        self.subtitle = f"{run['device']}, measured {run['measured_at'][:19].replace('T', ' ')}"
        self.tables = [figures_table(self.runs)]
        if run["routing"] and (calls := calls_table(run["routing"]))["rows"]:
            self.tables.append(calls)
        self.notes = [note for each in self.runs for note in run_notes(each)]
        if wants_baseline and baseline is None:
            self.notes.append(NO_RUN.format("baseline latent"))

        if run["statistics"]:
            self.title = f"{duration(run['statistics']['median_ms'])} per step"
            if baseline and baseline["statistics"]:
                self.speedup = baseline["statistics"]["median_ms"] / run["statistics"]["median_ms"]
                self.caveats = caveats(baseline, run)
                on_average = baseline["statistics"]["mean_ms"] / run["statistics"]["mean_ms"]
                self.title += f", {self.speedup:.2f}x baseline speed"
                if max(on_average / self.speedup, self.speedup / on_average) > UNEVEN:
                    self.title += f" ({on_average:.2f}x on average)"
                if self.caveats:
                    self.title += f", but {', and '.join(self.caveats)}"

    def json(self) -> str:
        document = {"format": "int8-attention-timing", "version": 1, "speedup": self.speedup, "notes": self.notes}
        return json.dumps({**document, "caveats": self.caveats, "runs": self.runs}, indent=2)

    def text(self) -> str:
        heading = f"{self.title}\n{self.subtitle}".strip()
        return "\n\n".join([heading, *map(text_table, self.tables), *self.notes])

    def markdown(self) -> str:
        heading = f"**{self.title}**\n\n{self.subtitle}".strip()
        return "\n\n".join([heading, *map(markdown_table, self.tables), *self.notes])

    def panel(self) -> dict[str, Any]:
        replayed = [run["replayed"] for run in self.runs]
        return {
            "title": self.title,
            "subtitle": self.subtitle,
            "doubtful": bool(self.caveats) or not self.runs,
            "replayed": any(replayed),
            "label": "" if not any(replayed) else "Replayed" if all(replayed) else "Partly replayed",
            "series": [{"label": LABELS[run["role"]], "step_ms": run["step_ms"]} for run in self.runs],
            "tables": self.tables,
            "notes": self.notes,
            "markdown": self.markdown(),
            "json": self.json(),
        }
