"""Results as PNG figures. Importing this needs matplotlib."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from .results import Cell, Results, Row

OUR_COLOURS = ("#d62728", "#ff7f0e", "#e377c2", "#8c564b", "#f2b705", "#7f0000", "#ff9896", "#c2185b")
PEER_COLOURS = ("#444444", "#1f77b4", "#2ca02c", "#aaaaaa", "#9467bd", "#17becf", "#bcbd22", "#0b3d91", "#98df8a")

Colours = dict[str, str]


def save(results: Results, folder: Path) -> list[Path]:
    """Write each figure for which the results have data. Those of one shape show the heaviest real one."""
    rows = [row for row in results.rows if _timed(row)]
    if not rows:
        return []
    main = max(rows, key=lambda row: (not row.shape.swept, row.shape.operations))
    colours = _colours(rows)
    paths = []
    for name, draw, data in (
        ("throughput", _throughput, _length_series(rows)),
        ("latency", _latency, [main]),
        ("speed-error", _speed_and_error, [main]),
        ("memory", _memory, [main] if any(cell.peak_bytes for cell in main.cells) else []),
    ):
        if data:
            figure, axes = new_figure()
            axes.set_title(f"{draw(axes, data, colours)}\n{results.machine['card']}", fontsize=11)
            paths.append(folder / f"{name}.png")
            figure.savefig(paths[-1])
    return paths


def new_figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def _timed(row: Row) -> list[Cell]:
    return [cell for cell in row.cells if cell.timing]


def _colours(rows: list[Row]) -> Colours:
    colours: Colours = {}
    for ours, palette in ((True, OUR_COLOURS), (False, PEER_COLOURS)):
        names = dict.fromkeys(cell.name for row in rows for cell in row.cells if (cell.kind == "ours") == ours)
        colours |= {name: palette[index % len(palette)] for index, name in enumerate(names)}
    return colours


def _length_series(rows: list[Row]) -> list[Row]:
    """The largest set of self-attention rows that differ only in length."""
    series: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        shape = row.shape
        if shape.queries == shape.keys:
            series[shape.batch, shape.heads, shape.head_dim, shape.causal, shape.swept, row.dtype].append(row)
    largest: list[Row] = max(series.values(), key=len, default=[])
    return sorted(largest, key=lambda row: row.shape.keys)


def _throughput(axes: Axes, rows: list[Row], colours: Colours) -> str:
    points: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    for row in rows:
        for cell in row.cells:
            if cell.timing and cell.kind != "approximate":
                points[cell.name, cell.kind].append((row.shape.keys, row.tops(cell.timing)))
    for (name, kind), line in points.items():
        tokens, tops = zip(*line, strict=True)
        width = 2.6 if kind == "ours" else 1.2
        axes.plot(tokens, tops, "o-", label=name, color=colours[name], linewidth=width, markersize=2 + width)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="Tokens", ylabel="TOPS, quantization included", ylim=(0, None))
    legend(axes)
    shape = rows[0].shape
    return f"Dense attention by length: {shape.heads} heads of {shape.head_dim}, batch {shape.batch}, {rows[0].dtype}"


def _latency(axes: Axes, rows: list[Row], colours: Colours) -> str:
    cells = _timed(rows[0])[::-1]
    for cell in cells:
        samples = cell.timing.samples_ms if cell.timing else []
        axes.scatter(samples, [cell.name] * len(samples), color=colours[cell.name], alpha=0.45)
    axes.set(xlabel="Milliseconds a call, one dot for each round", xlim=(0, None))
    return f"Latency: {rows[0].title}"


def _speed_and_error(axes: Axes, rows: list[Row], colours: Colours) -> str:
    for cell in rows[0].cells:
        if cell.timing and cell.errors:
            point = (100 * cell.errors.relative_l2, rows[0].tops(cell.timing))
            marker = "D" if cell.kind == "ours" else "o"
            axes.scatter(*point, s=70, label=cell.name, color=colours[cell.name], marker=marker)
    axes.set(xlabel="Relative L2 error on Gaussian inputs, %", ylabel="TOPS", xscale="log", ylim=(0, None))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    legend(axes)
    return f"Speed against error: {rows[0].title}"


def _memory(axes: Axes, rows: list[Row], colours: Colours) -> str:
    for cell in rows[0].cells[::-1]:
        if cell.peak_bytes:
            bar = axes.barh(cell.name, cell.peak_bytes / rows[0].shape.query_bytes, color=colours[cell.name])
            axes.bar_label(bar, fmt="%.2f", padding=3)
    axes.set(xlabel="Peak extra memory in sizes of Q, output included")
    return f"Memory: {rows[0].title}"


def legend(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
