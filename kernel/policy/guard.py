"""When a layer is measured, what passes, and how far up the ladder each layer has had to move."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from .call import Call
from .probe import Reading
from .route import Route, Site

DEFAULT_MAX_ERROR = 0.1
SHORTEST_INTERVAL, LONGEST_INTERVAL = 4, 10  # steps between probes
TOLERANCE_SLACK = 2  # the kernel meets its tolerance only by an estimate


@dataclass(slots=True)
class Layer:
    """What the guard knows of a block's calls of one shape."""

    rung: int = 0  # the lowest that they may use
    probes: int = 0
    probed_step: int = -1
    probed_route: tuple[str, float] | None = None  # its precision and tolerance
    lowest: float = math.inf  # of the scales that have passed
    highest: float = 0.0

    def approve(self, step: int, route: Route) -> None:
        self.probed_step, self.probed_route = step, (route.precision, route.tolerance)
        self.lowest, self.highest = min(self.lowest, route.k_range), max(self.highest, route.k_range)


class Guard:
    def __init__(self, max_error: float, tolerance: float, steps: int) -> None:
        self._max_error = max_error
        # Drawing's error is independent of quantization's, so their squares add. Quantization may take max_error in the
        # worst head and half of it as a rule. Whoever lowers max_error means it as a limit on the whole.
        drawing = TOLERANCE_SLACK * tolerance
        self._sparse_worst = max_error if max_error < DEFAULT_MAX_ERROR else math.hypot(max_error, drawing)
        self._sparse_typical = math.hypot(max_error / 2, drawing)
        self._interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, math.ceil(steps / 2)))
        self._layers: defaultdict[tuple[object, ...], Layer] = defaultdict(Layer)

    def layer(self, site: Site, call: Call) -> Layer:
        # Devices share nothing, so the timing of their threads changes no result.
        return self._layers[site.block, call.shape, call.mask is None, call.q.device]

    def is_due(self, layer: Layer, step: int, route: Route) -> bool:
        if not (self._max_error or route.tolerance):  # sparse calls are measured for the summary even so
            return False
        return (
            step == layer.probed_step  # the step's other model calls: context windows, regions, the other prompt
            or step // self._interval != layer.probed_step // self._interval
            or (route.precision, route.tolerance) != layer.probed_route
            or not layer.lowest <= route.k_range <= layer.highest
        )

    def passes(self, reading: Reading) -> bool:
        if not self._max_error:
            return True
        if reading.density in (None, 1):  # no tile was left out
            return reading.worst <= self._max_error
        return reading.worst <= self._sparse_worst and reading.typical <= self._sparse_typical
