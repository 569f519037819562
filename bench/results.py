"""What a benchmark measured, and its JSON form."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

import numpy

from .shapes import Shape
from .stored import Format

FORMAT = Format("int8-attention-benchmark", 1, "a file of benchmark results")

# An approximate kernel (sparse, or 4-bit) makes another trade: it is timed whatever its error, and never ranked.
Kind = Literal["ours", "dense", "approximate"]
Status = Literal["PASS", "FAIL", "APPROX", "SKIP", "OOM", "ERROR"]


@dataclass
class Errors:
    max_abs: float
    mean_abs: float
    p99_abs: float
    cosine: float
    relative_l2: float
    worst_head_l2: float
    gain: float | None = None  # Results of release 0.1.0 have none.


@dataclass
class Timing:
    samples_ms: list[float]
    mean_ms: float
    p50_ms: float
    p95_ms: float
    deviation_ms: float
    host_us: float

    @classmethod
    def of(cls, samples_ms: list[float], host_us: list[float]) -> "Timing":
        p50, p95 = numpy.percentile(samples_ms, [50, 95]).tolist()
        mean, deviation = statistics.fmean(samples_ms), statistics.pstdev(samples_ms)
        return cls(samples_ms, mean, p50, p95, deviation, statistics.median(host_us))


@dataclass
class Cell:
    """One kernel on one shape. It has a timing only if its result was accepted."""

    name: str
    kind: Kind
    status: Status = "SKIP"
    detail: str = ""
    errors: Errors | None = None
    timing: Timing | None = None
    peak_bytes: int | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)
    unfused_ms: float | None = None


@dataclass
class Row:
    shape: Shape
    dtype: str
    cells: list[Cell]

    @property
    def title(self) -> str:
        return f"{self.shape.name} {self.dtype}"

    def tops(self, timing: Timing) -> float:
        return self.shape.operations / timing.p50_ms / 1e9

    def fastest_peer(self) -> tuple[str, Timing] | None:
        timed = [(cell.name, cell.timing) for cell in self.cells if cell.kind == "dense" and cell.timing]
        return min(timed, key=lambda peer: peer[1].p50_ms, default=None)


@dataclass
class FirstCall:
    name: str
    path: str
    cold: bool
    seconds: float


@dataclass
class Verdict:
    """The card check's answer. "incomplete" means that something which was asked for did not run or pass."""

    outcome: Literal["faster", "no faster", "incomplete", "failed", "cannot run"]
    title: str
    advice: list[str]


@dataclass
class Results:
    machine: dict[str, str]
    baseline: str
    absent: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    first_calls: list[FirstCall] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    verdict: Verdict | None = None

    def to_json(self) -> str:
        return FORMAT.write(self)

    @classmethod
    def from_json(cls, text: str | bytes, subject: str = "The file") -> "Results":
        return FORMAT.read(cls, text, subject, _check)


def passed(rows: list[Row]) -> bool:
    """Our kernel ran at least once, and never crashed or gave a wrong result."""
    statuses = {cell.status for row in rows for cell in row.cells if cell.kind == "ours"}
    return "PASS" in statuses and not statuses & {"FAIL", "ERROR"}


def _check(results: Results) -> None:
    """What the tables look up or divide by."""
    if "card" not in results.machine:
        raise ValueError("machine.card is missing")
    for index, row in enumerate(results.rows):
        shape = row.shape
        if min(shape.batch, shape.heads, shape.queries, shape.keys, shape.head_dim) <= 0:
            raise ValueError(f"rows[{index}].shape has a size that is not positive")
        if any(min(cell.timing.mean_ms, cell.timing.p50_ms) <= 0 for cell in row.cells if cell.timing):
            raise ValueError(f"rows[{index}] has a time that is not positive")
