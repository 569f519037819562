"""Results as tables of text cells, for the terminal, Markdown and the node's panel."""

from collections.abc import Callable, Sequence
from typing import Protocol

from .results import Cell, Results, Row, passed
from .text_table import BLANK, Table, markdown_table, text_table

STAGES = ("statistics", "quantize", "attention")

BRIEF = ("ms", "TOPS", "Speed-up", "Error", "Gain", "Check")
TERMINAL = ("ms", "TOPS", "Speed-up", "Host us", "Memory/Q", "Error", "Gain", "Check")
FULL = (*TERMINAL, "Mean ms", "P95 ms", "Deviation", "Rounds", "Cosine", "Max abs", "Mean abs", "P99 abs")


class Measured(Protocol):
    machine: dict[str, str]


def shape_table(row: Row, baseline: str, columns: Sequence[str]) -> Table:
    """Every kernel on one shape."""
    values = [_values(row, cell, baseline) for cell in row.cells]
    return Table(
        f"{row.title} ({row.shape.sizes})" if row.shape.sizes != row.shape.name else row.title,
        ["Kernel", *columns],
        [
            [cell.name, *(value.get(column, BLANK) for column in columns)]
            for cell, value in zip(row.cells, values, strict=True)
        ],
        [index for index, cell in enumerate(row.cells) if cell.kind == "ours"],
    )


def overview(results: Results) -> list[Table]:
    """The tables that span all shapes, less those for which nothing was measured."""
    tables = (_speed_ups(results), _throughput(results), _stages(results), _first_calls(results))
    return [table for table in tables if table.rows]


def notes(results: Results) -> list[str]:
    """The run's own notes, the absent peers, and why each empty cell is empty."""
    shapes_by_detail: dict[tuple[str, str], list[str]] = {}
    for row in results.rows:
        for cell in row.cells:
            if cell.detail:
                shapes_by_detail.setdefault((cell.name, cell.detail), []).append(row.title)
    return [
        *dict.fromkeys(results.notes),
        *(f"{name} is absent: {reason}" for name, reason in results.absent.items()),
        *(f"{name} on {', '.join(shapes)}: {detail}" for (name, detail), shapes in shapes_by_detail.items()),
    ]


def heading(results: Measured) -> str:
    versions = (f"{name} {value}" for name, value in results.machine.items() if name != "card")
    return f"{results.machine['card']} | {', '.join(versions)}"


def markdown(results: Results) -> str:
    if results.verdict:
        verdict = "\n\n".join([f"**{results.verdict.title}.**", *results.verdict.advice, heading(results)])
    else:
        verdict = f"**{'PASS' if passed(results.rows) else 'FAIL'}** on {heading(results)}"
    shapes = [shape_table(row, results.baseline, FULL) for row in results.rows]
    return document("INT8 Attention benchmark", verdict, notes(results), overview(results) + shapes)


def document(title: str, opening: str, remarks: list[str], tables: list[Table]) -> str:
    """A Markdown report."""
    parts = [f"# {title}", opening]
    if remarks:
        parts.append("\n".join(f"- {remark}" for remark in remarks))
    for table in tables:
        parts += [f"## {table.title}", markdown_table(table.columns, table.rows)]
    return "\n\n".join(parts) + "\n"


def plain(table: Table) -> str:
    """Aligned text, without the columns that are empty."""
    columns = [column for column in zip(table.columns, *table.rows, strict=True) if set(column[1:]) != {BLANK}]
    names, *rows = zip(*columns, strict=True)
    return f"{table.title}\n{text_table(names, rows)}"


def _values(row: Row, cell: Cell, baseline: str) -> dict[str, str]:
    values: dict[str, str] = {"Check": cell.status}
    if errors := cell.errors:
        values |= {
            "Error": f"{errors.relative_l2:.2%}",
            "Gain": BLANK if errors.gain is None else f"{errors.gain:.2%}",
            "Cosine": f"{errors.cosine:.5f}",
            "Max abs": f"{errors.max_abs:.1e}",
            "Mean abs": f"{errors.mean_abs:.1e}",
            "P99 abs": f"{errors.p99_abs:.1e}",
        }
    if timing := cell.timing:
        values |= {
            "ms": f"{timing.p50_ms:.3f}",
            "Mean ms": f"{timing.mean_ms:.3f}",
            "P95 ms": f"{timing.p95_ms:.3f}",
            "Deviation": f"{timing.deviation_ms / timing.mean_ms:.1%}",
            "Rounds": str(len(timing.samples_ms)),
            "TOPS": f"{row.tops(timing):.0f}",
            "Host us": f"{timing.host_us:.0f}",
        }
        for other in row.cells:
            if other.name == baseline and other.timing:
                values["Speed-up"] = f"{other.timing.p50_ms / timing.p50_ms:.2f}x"
    if cell.peak_bytes is not None:
        values["Memory/Q"] = f"{cell.peak_bytes / row.shape.query_bytes:.2f}"
    return values


def _by_kernel(rows: list[Row], text: Callable[[Row, Cell], str | None]) -> tuple[list[str], list[list[str]]]:
    """A column for each kernel that has a text in some row, and a line for each row."""
    texts = [{cell.name: value for cell in row.cells if (value := text(row, cell))} for row in rows]
    names = list(dict.fromkeys(name for line in texts for name in line))
    return names, [[line.get(name, BLANK) for name in names] for line in texts]


def _speed_ups(results: Results) -> Table:
    def speed_up(row: Row, cell: Cell) -> str | None:
        peer = row.fastest_peer()
        if cell.kind != "ours" or peer is None:
            return None
        return f"{peer[1].p50_ms / cell.timing.p50_ms:.2f}x" if cell.timing else cell.status

    names, lines = _by_kernel(results.rows, speed_up)
    peers = (row.fastest_peer() for row in results.rows)
    rows = [[row.title, peer[0], *line] for row, peer, line in zip(results.rows, peers, lines, strict=True) if peer]
    return Table("Speed-up over the fastest dense peer", ["Shape", "Peer", *names], rows)


def _throughput(results: Results) -> Table:
    timed = [row for row in results.rows if any(cell.timing for cell in row.cells)]
    names, lines = _by_kernel(timed, lambda row, cell: f"{row.tops(cell.timing):.0f}" if cell.timing else cell.status)
    rows = [[row.title, *line] for row, line in zip(timed, lines, strict=True)]
    return Table("TOPS, quantization included", ["Shape", *names], rows)


def _stages(results: Results) -> Table:
    rows = []
    for row in results.rows:
        for cell in row.cells:
            if cell.stages_ms and cell.timing:
                times = (*map(cell.stages_ms.get, STAGES), cell.timing.p50_ms, cell.unfused_ms)
                rows.append([row.title, cell.name, *(BLANK if time is None else f"{time:.3f}" for time in times)])
    return Table("Stages, ms", ["Shape", "Kernel", *map(str.capitalize, STAGES), "Whole call", "Unfused"], rows)


def _first_calls(results: Results) -> Table:
    rows = [
        [call.name, call.path, "cold" if call.cold else "cached", f"{call.seconds:.2f}"] for call in results.first_calls
    ]
    return Table("First call", ["Kernel", "Path", "Cache", "Seconds"], rows)
