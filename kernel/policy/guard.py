"""When a layer is measured, what passes, and how far up the ladder each layer has had to move."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from .call import Call
from .probe import Reading
from .route import Route, Site

DEFAULT_MAX_ERROR = 0.1
SHORTEST_INTERVAL, LONGEST_INTERVAL = 4, 10  # steps between probes
TOLERANCE_SLACK = 2  # the kernel meets its tolerance only by an estimate


@dataclass(slots=True)
class Layer:
    """What the guard knows of one attention of the model, whatever the length of its calls."""

    rung: int = 0  # the lowest that they may use
    probes: int = 0
    passed: dict[int, int] = field(default_factory=dict)  # by rung, the step of its latest check
    lowest: float = math.inf  # of the scales that have passed
    highest: float = 0.0

    def approve(self, step: int, rung: int, route: Route) -> None:
        self.passed[rung] = step
        self.lowest, self.highest = min(self.lowest, route.k_range), max(self.highest, route.k_range)


class Guard:
    def __init__(self, max_error: float, steps: int) -> None:
        self._max_error = max_error
        self._interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, math.ceil(steps / 2)))
        self._layers: defaultdict[tuple[object, ...], Layer] = defaultdict(Layer)

    def layer(self, site: Site, call: Call) -> Layer:
        # Devices share nothing, so the timing of their threads changes no result.
        return self._layers[site.block, site.layer, call.q.device]

    def is_due(self, layer: Layer, step: int, rung: int, route: Route) -> bool:
        if not (self._max_error or route.tolerance):  # sparse calls are measured for the summary even so
            return False
        # A checked step's other model calls are checked too: context windows, regions, the other prompt.
        recent = 0 < step - layer.passed.get(rung, step) < self._interval
        return not (recent and layer.lowest <= route.k_range <= layer.highest)

    def passes(self, reading: Reading, tolerance: float) -> bool:
        limit, drawing = self._max_error, TOLERANCE_SLACK * tolerance
        if not limit:
            return True
        if reading.density in (None, 1):  # no tile was left out
            return reading.worst <= limit
        # Drawing's error is independent of quantization's, so their squares add. Quantization may take max_error in the
        # worst head and half of it as a rule. Whoever lowers max_error means it as a limit on the whole.
        worst = limit if limit < DEFAULT_MAX_ERROR else math.hypot(limit, drawing)
        return reading.worst <= worst and reading.typical <= math.hypot(limit / 2, drawing)
