"""Time against PSNR. Importing this needs matplotlib."""

from pathlib import Path

from ..figures import OUR_COLOURS, PEER_COLOURS, legend, new_figure
from .scores import MAX_PSNR, Scores


def save(scores: Scores, path: Path) -> None:
    figure, axes = new_figure()
    (baseline, stock), *others = ((score, score.figures) for score in scores.rows if score.figures)
    # A peer that is stock attention under another name would stretch the axis.
    others = [(score, figures) for score, figures in others if min(figures.psnr) < MAX_PSNR]
    axes.axvline(stock.all_ms / 1000, color="#888888", linestyle="--", linewidth=1, label=f"stock ({baseline.name})")
    for ours, palette in ((True, OUR_COLOURS), (False, PEER_COLOURS)):
        side = [(score, figures) for score, figures in others if (score.kind == "ours") == ours]
        for index, (score, figures) in enumerate(side):
            seconds, colour = figures.all_ms / 1000, palette[index % len(palette)]
            axes.vlines(seconds, min(figures.psnr), max(figures.psnr), color=colour, linewidth=1, alpha=0.5)
            marker, size = "^" if score.sparse else "o", 110 if ours else 55
            axes.scatter(seconds, figures.median_psnr, s=size, color=colour, marker=marker, label=score.name, zorder=3)
    axes.set(
        xlabel="Seconds in attention, all steps (triangles are sparse)",
        ylabel="PSNR against stock, dB (median and range)",
        xlim=(0, None),
    )
    axes.set_title(f"{scores.title}\n{scores.machine['card']}", fontsize=11, wrap=True)
    legend(axes)
    figure.savefig(path)
