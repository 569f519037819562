"""Counts one sampler run's attention calls."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...kernel import PRECISIONS

Shape = tuple[int, int, int, int, int]  # batch, heads, queries, keys, head dim
Outcome = tuple[str, Shape | None]  # the precision that a call ran in, or the reason that it was declined


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[Outcome] = Counter()
        self._kernels: set[str] = set()
        self._lock = threading.Lock()  # ComfyUI samples on one thread per GPU

    def add(self, outcomes: Iterable[Outcome], kernels: Iterable[str] = ()) -> None:
        with self._lock:
            self._counts.update(outcomes)
            self._kernels.update(kernels)

    def decline(self, outcomes: list[Outcome], reason: str) -> None:
        """Counts calls that were added as INT8, but whose results were not used, as declined."""
        with self._lock:
            self._counts -= Counter(outcomes)
            self._counts.update((reason, shape) for _, shape in outcomes)

    def as_dict(self) -> dict[str, Any]:
        """The counts as plain JSON values, the most frequent first."""
        with self._lock:
            counts, kernels = self._counts.most_common(), sorted(self._kernels)
        int8: list[dict[str, Any]] = []
        declined: list[dict[str, Any]] = []
        for (route, shape), calls in counts:
            rows, label = (int8, "precision") if route in PRECISIONS else (declined, "reason")
            rows.append({label: route, "shape": list(shape) if shape else None, "calls": calls})
        return {
            "int8_calls": sum(row["calls"] for row in int8),
            "declined_calls": sum(row["calls"] for row in declined),
            "kernels": kernels,
            "int8": int8,
            "declined": declined,
        }
