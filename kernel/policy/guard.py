"""When a layer is measured, what passes, and how far up the ladder each layer has had to move."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from .call import Call
from .probe import Reading
from .route import Route, Site

LONGEST_INTERVAL = 10  # steps between probes
# The kernel's tolerance is only an estimate, and quantization adds its own error.
TOLERANCE_SLACK = 2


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
    def __init__(self, max_error: float, steps: int) -> None:
        self._max_error = max_error
        self._interval = min(LONGEST_INTERVAL, max(1, math.ceil(steps / 2)))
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

    def passes(self, reading: Reading, route: Route) -> bool:
        if not self._max_error:
            return True
        return reading.worst <= self._max_error and not 0 < TOLERANCE_SLACK * route.tolerance < reading.typical
