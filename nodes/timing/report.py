"""A run and its baseline as JSON, as text, as Markdown and as the report panel's data."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ...bench.stored import Format
from ...bench.text_table import BLANK, Table, markdown_table, text_table
from ..comparison.visibility import Visibility
from .caveats import Figures, caveats, speedup
from .statistics import duration
from .verdict import Verdict, judge

FORMAT = Format("int8-attention-timing", 1, "an INT8 Attention timing report")
NO_RUN = (
    "No timed run made the {}. With denoise 0, nothing is sampled. Otherwise turn INT8 Step Timer on, and connect "
    "its model output to the sampler, and its timing output and that sampler's latent to this node."
)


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
    ("Model calls", ("model_calls",), str),
    ("Attention's share", ("attention", "share"), "{:.1%}".format),
    ("Attention per step", ("attention", "ms_per_step"), duration),
    ("Quantization per step", ("attention", "quantization_ms_per_step"), duration),
    ("Main kernel per step", ("attention", "kernel_ms_per_step"), duration),
    ("Peak VRAM", ("peak_vram_bytes",), gigabytes),
    ("INT8 calls", ("routing", "int8_calls"), str),
    ("Declined calls", ("routing", "declined_calls"), str),
]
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
            rows.append([label, *(BLANK if value is None else text(value) for value in values)])
    return Table("", ["", *(LABELS[run["role"]] for run in runs)], rows)


def route_name(group: Figures) -> str:
    remarks = ", ".join(filter(None, [group["detour"], group["scale"] and f"scale {group['scale']}"]))
    return f"INT8 {'sparse ' * group['sparse']}{group['precision']}" + (f" ({remarks})" if remarks else "")


def calls_table(routing: Figures) -> Table:
    groups = [(route_name(group), group) for group in routing["int8"]]
    groups += [(f"Declined: {group['reason']}", group) for group in routing["declined"]]
    rows = [[name, "x".join(map(str, group["shape"] or [BLANK])), str(group["calls"])] for name, group in groups]
    return Table("", ["Attention", "BxHxQxKxD", "Calls"], rows)


def run_notes(run: Figures) -> list[str]:
    notes = []
    if run["replayed"]:
        notes.append("replayed from ComfyUI's cache. Turn on measure_every_run on its timer to measure again.")
    if run["matched_by"] == "sampler":
        notes.append("the latent was changed after sampling, so this is the nearest timed sampler's run.")
    if len(run["step_ms"]) == 1:
        notes.append("there was only one step, so the figures include warm-up.")
    if run["attention_mode"] != "off" and run["step_ms"] and not run["attention"]:
        notes.append("no attention call was seen. The model is compiled, or bypasses ComfyUI's attention hook.")
    if run["attention_mode"] == "stages" and run["attention"] and run["attention"]["kernel_ms_per_step"] is None:
        notes.append("no timed call ran on the CUDA kernel, so attention is not split into stages.")
    return [f"{LABELS[run['role']]}: {note}" for note in notes]


@dataclass
class Document:
    speedup: float | None
    notes: list[str]
    caveats: list[str]
    verdict: Verdict | None
    runs: list[Figures]


class Report:
    """`run` or `baseline` is None where no timed run made the latent."""

    def __init__(
        self, run: Figures | None, baseline: Figures | None, wants_baseline: bool, seen: Visibility | None = None
    ) -> None:
        self.runs: list[Figures] = []
        self.tables: list[Table] = []
        self.speedup: float | None = None
        self.caveats: list[str] = []
        self.verdict: Verdict | None = None
        self.title, self.subtitle = "No timing", ""
        if run is None:
            self.notes = [NO_RUN.format("latent")]
            return

        self.runs = [{"role": "baseline", **baseline}] if baseline else []
        self.runs.append({"role": "measured", **run})
        self.subtitle = f"{run['device']}, measured {run['measured_at'][:19].replace('T', ' ')}"
        self.tables = [figures_table(self.runs)]
        if run["routing"] and (calls := calls_table(run["routing"])).rows:
            self.tables.insert(0, calls)
        self.notes = [note for each in self.runs for note in run_notes(each)]
        if wants_baseline and baseline is None:
            self.notes.append(NO_RUN.format("baseline latent"))

        if run["statistics"]:
            self.title = f"{duration(run['statistics']['median_ms'])} per step"
            if baseline and baseline["statistics"]:
                found = caveats(baseline, run)
                self.speedup, self.caveats = speedup(baseline, run, "median_ms"), [caveat.clause for caveat in found]
                self.verdict = judge(baseline, run, found, seen)
                self.title = self.verdict.speed + ". No fair test of INT8" * bool(found)

    def json(self) -> str:
        return FORMAT.write(Document(self.speedup, self.notes, self.caveats, self.verdict, self.runs))

    def text(self) -> str:
        return self._page(self.title, text_table)

    def markdown(self) -> str:
        return self._page(f"**{self.title}**", markdown_table)

    def _page(self, title: str, table: Callable[[list[str], list[list[str]]], str]) -> str:
        verdict = "\n".join(f"- {label}: {text}" for label, text in self.verdict.lines()) if self.verdict else ""
        tables = (table(each.columns, each.rows) for each in self.tables)
        return "\n\n".join(filter(None, [title, verdict, self.subtitle, *tables, *self.notes]))

    def panel(self) -> dict[str, Any]:
        replayed = [run["replayed"] for run in self.runs]
        return {
            "title": self.title,
            "subtitle": self.subtitle,
            "verdict": self.verdict.lines() if self.verdict else [],
            "doubtful": (self.verdict.idle_sparsity or not self.verdict.credited) if self.verdict else not self.runs,
            "replayed": any(replayed),
            "label": "" if not any(replayed) else "Replayed" if all(replayed) else "Partly replayed",
            "series": [{"label": LABELS[run["role"]], "step_ms": run["step_ms"]} for run in self.runs],
            "tables": list(map(asdict, self.tables)),
            "notes": self.notes,
            "markdown": self.markdown(),
            "json": self.json(),
        }
