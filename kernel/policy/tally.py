"""What became of the attention calls of one or more sampling runs."""

from __future__ import annotations

import math
import threading
from collections import Counter
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Shape
from .probe import Reading
from .route import Route, Site

UNSEEN = "never reached the node"  # its row names a kind of module in place of a backend
_LOCK = threading.Lock()  # ComfyUI samples on one thread per GPU. A lock in each tally could not be pickled.


class Ran(NamedTuple):
    """What the calls of one row have in common."""

    precision: str
    sparse: bool
    detour: str | None
    scale: str | None  # what became of a schedule's scale other than 1: "applied" or "overridden"


class Move(NamedTuple):
    """A result that the guard rejected, and the route that took its place."""

    site: Site
    to: str
    error: float


class Tally:
    def __init__(self) -> None:
        self.unavailable = False  # some call was on a device where the kernel cannot run
        self._int8: Counter[tuple[Ran, Shape | None, str | None]] = Counter()
        self._declined: Counter[tuple[str, Shape | None, str]] = Counter()
        self._readings: list[Reading] = []
        self._moves: list[Move] = []
        self._drawn: dict[torch.device, Tensor] = {}

    def ran(self, route: Route, shape: Shape | None, kernel: str | None, k_range: float) -> None:
        scale = None if k_range == 1 else "applied" if route.k_range == k_range else "overridden"
        with _LOCK:
            self._int8[Ran(route.precision, route.tolerance > 0, route.detour, scale), shape, kernel] += 1

    def drawn(self, device: torch.device) -> Tensor:
        """The sum of the sparse calls' densities. It stays on the device, so that no call waits."""
        if device not in self._drawn:
            with torch.inference_mode(False):
                self._drawn[device] = torch.zeros((), dtype=torch.float32, device=device)
        return self._drawn[device]

    def declined(self, reason: str, shape: Shape | None, backend: str, unavailable: bool = False) -> None:
        with _LOCK:
            self._declined[reason, shape, backend] += 1
            self.unavailable |= unavailable

    def passed(self, reading: Reading) -> None:
        if all(map(math.isfinite, reading[:3])):
            self._readings.append(reading)

    def moved(self, move: Move) -> None:
        self._moves.append(move)

    def add(self, finished: Tally) -> None:
        self.unavailable |= finished.unavailable
        self._int8 += finished._int8
        self._declined += finished._declined
        self._readings += finished._readings
        self._moves += finished._moves
        for device, drawn in finished._drawn.items():
            self.drawn(device).add_(drawn)

    def calls(self) -> dict[str, Any]:
        """The counts as plain JSON values, the most frequent first."""
        with _LOCK:
            ran, left = self._int8.most_common(), self._declined.most_common()
        int8 = [_row(shape, n, **how._asdict()) for (how, shape, _), n in ran]
        declined = [_row(shape, n, reason=reason, backend=backend) for (reason, shape, backend), n in left]
        total = _work(int8 + declined)
        for row in int8 + declined:
            row["share"] = _work([row]) / total if total else 0.0
        return {
            "int8_calls": sum(row["calls"] for row in int8),
            "declined_calls": sum(row["calls"] for row in declined),
            "int8_share": _work(int8) / total if total else 0.0,
            "share_is_known": all(row["shape"] for row in declined),  # or else it is of the calls whose size is known
            "kernels": sorted({kernel for (*_, kernel), _ in ran if kernel}),
            "int8": int8,
            "declined": declined,
        }

    def findings(self) -> dict[str, Any]:
        """What the guard measured, as plain JSON values. The errors are those of the results that were used."""
        readings, sparse = self._readings, [reading for reading in self._readings if reading.density is not None]
        sparse_calls = sum(row["calls"] for row in self.calls()["int8"] if row["sparse"])
        return {
            "probes": len(readings) + len(self._moves),
            "worst_error": max((reading.worst for reading in readings), default=None),
            "error": _root_mean_square([reading.typical for reading in readings]),
            "gain": _root_mean_square([reading.gain for reading in readings]),
            "density": sum(map(float, self._drawn.values())) / sparse_calls if sparse_calls else None,
            "sparse_error": _root_mean_square([reading.typical for reading in sparse]),
            "demoted": [
                {"block": site.block, "to": to, "step": site.step + 1, "error": error if error < math.inf else None}
                for site, to, error in self._moves
            ],
        }


def _row(shape: Shape | None, calls: int, **labels: Any) -> dict[str, Any]:
    return {**labels, "shape": list(shape) if shape else None, "calls": calls}


def _work(rows: list[dict[str, Any]]) -> int:
    """In proportion to the multiplications of dense attention."""
    return sum(math.prod(row["shape"]) * row["calls"] for row in rows if row["shape"])


def _root_mean_square(figures: list[float]) -> float | None:
    return math.sqrt(fmean(figure * figure for figure in figures)) if figures else None
