"""What a quality run measured, as JSON and as a table."""

import statistics
from dataclasses import dataclass, field

from ..results import Kind
from ..stored import Format
from ..text_table import BLANK, Table

FORMAT = Format("int8-attention-quality", 2, "a file of quality results")
# Equal videos would have an infinite PSNR, which JSON cannot hold.
MAX_PSNR = 120
COLUMNS = ("ms", "Late ms", "Speed-up", "Density", "Error", "Worst", "Gain", "PSNR", "Least")


@dataclass
class Figures:
    all_ms: float
    late_ms: float
    relative_l2: float
    worst_head_l2: float
    gain: float
    density: float | None
    psnr: list[float]  # for each seed

    @property
    def median_psnr(self) -> float:
        return statistics.median(self.psnr)


@dataclass
class Score:
    """One kernel's figures, or the reason why it has none."""

    name: str
    kind: Kind
    sparse: bool
    figures: Figures | None = None
    detail: str = ""


@dataclass
class Scores:
    machine: dict[str, str]
    weights: str  # the start of the file's SHA-256
    grid: list[int]
    steps: int
    seeds: list[int]
    # False where the reference stood in for our kernel, so that times mean nothing.
    timed: bool
    absent: dict[str, str] = field(default_factory=dict)
    rows: list[Score] = field(default_factory=list)  # Stock attention is the first.
    # Version 1 lacks these, and the defaults describe its runs.
    model: str = "wan"
    dropped: int = 0  # tokens that the empty prompt is shorter by
    our_warm_up: bool = True

    def to_json(self) -> str:
        return FORMAT.write(self)

    @classmethod
    def from_json(cls, text: bytes, subject: str = "The file") -> "Scores":
        return FORMAT.read(cls, text, subject, _check)

    @property
    def title(self) -> str:
        grid, shorter = "x".join(map(str, self.grid)), f", empty prompt {self.dropped} tokens shorter"
        run = f"{grid} tokens, {self.steps} steps, {len(self.seeds)} seeds{shorter if self.dropped else ''}"
        return f"Small {'prompted ' * (self.model == 'prompted')}video model, {run}"

    def table(self) -> Table:
        values = [self._values(score) for score in self.rows]
        return Table(
            self.title, ["Kernel", *COLUMNS], [[v["Kernel"], *(v.get(c, BLANK) for c in COLUMNS)] for v in values]
        )

    def notes(self) -> list[str]:
        warmed = self.our_warm_up and any(score.kind == "ours" and score.sparse for score in self.rows)
        return [
            *(["Our sparse variants ran the first fifth of the steps dense, which Density leaves out."] * warmed),
            *([] if self.timed else ["The reference did our kernel's arithmetic, so nothing is timed."]),
            *(f"{name} is absent: {reason}" for name, reason in self.absent.items()),
            *(f"{score.name} failed: {score.detail}" for score in self.rows if score.detail),
        ]

    def _values(self, score: Score) -> dict[str, str]:
        values, figures, stock = {"Kernel": score.name}, score.figures, self.rows[0].figures
        if figures and stock and self.timed:
            values["ms"], values["Late ms"] = f"{figures.all_ms:.0f}", f"{figures.late_ms:.0f}"
            values["Speed-up"] = f"{stock.all_ms / figures.all_ms:.2f}x"
        if figures and figures is not stock:
            values |= {
                "Density": BLANK if figures.density is None else f"{figures.density:.0%}",
                "Error": f"{figures.relative_l2:.2%}",
                "Worst": f"{figures.worst_head_l2:.2%}",
                "Gain": f"{figures.gain:.2%}",
                "PSNR": f"{figures.median_psnr:.1f}",
                "Least": f"{min(figures.psnr):.1f}",
            }
        return values


def _check(scores: Scores) -> None:
    measured = [score.figures for score in scores.rows if score.figures]
    has_stock = bool(scores.rows and scores.rows[0].figures)
    if not (has_stock and "card" in scores.machine and all(each.psnr and each.all_ms > 0 for each in measured)):
        raise ValueError("it lacks the card, stock attention's row, a time or a PSNR")
