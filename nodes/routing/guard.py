"""Decides when a layer is probed, and moves layers that are over max_error to a more exact route."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..schedules.profile import LADDER
from .probe import Reading, Transfer
from .tally import Outcome

# A probe reads K and V once, so its share of a call falls with the number of queries. Probing once for this many
# queries sampled is every 14th step of Flux at 1024 x 1024.
QUERIES_PER_PROBE = 64_000
MIN_INTERVAL = 4


@dataclass(eq=False, slots=True)
class Layer:
    """What the guard knows of one attention call of the model."""

    block: int
    interval: int  # steps between probes
    rung: int = 0  # the lowest rung of LADDER that it may use
    passed: tuple[int, int] | None = None  # the rung and the interval's number at the last good probe
    lowest: float = math.inf  # the scales that have passed
    highest: float = 0.0
    unread: list["Mended"] = field(default_factory=list)  # from its last model call, which may run it more than once

    def is_due(self, rung: int, scale: float, step: int) -> bool:
        return self.passed != (rung, step // self.interval) or not self.lowest <= scale <= self.highest


Probed = tuple[Layer, int, float]  # with the rung and the scale that it ran at


class Mended(NamedTuple):
    """A probe that has mended its own result if need be, so that its reading can wait."""

    probed: Probed
    figures: Transfer
    step: int
    outcome: Outcome

    def read(self) -> tuple[Probed, Reading]:
        return self.probed, Reading(*self.figures.read())


class Guard:
    def __init__(self, max_error: float, steps: int, every_step: bool = False) -> None:
        self.max_error = max_error
        self.every_step = every_step  # and every model call within a step
        self._longest_interval = max(1, math.ceil(steps / 2))
        # A lane is one conditioning branch on one device. Lanes share nothing, so thread timing changes no result.
        self.lanes: defaultdict[Hashable, dict[Hashable, Layer]] = defaultdict(dict)
        self.errors: list[float] = []  # of the probes that passed
        self.demoted: list[dict[str, Any]] = []
        self.replaced: list[Outcome] = []  # calls whose INT8 result was overwritten on the device
        self.output_sums: list[Transfer] = []  # of the probed model calls, which may not have waited for them

    def new_layer(self, block: int, queries: int) -> Layer:
        return Layer(block, min(self._longest_interval, max(MIN_INTERVAL, math.ceil(QUERIES_PER_PROBE / queries))))

    def culprits(self, readings: list[tuple[Probed, Reading]], output_finite: bool) -> list[tuple[Probed, float]]:
        """The probes that spoil this model call, with their errors."""
        # A layer whose exact result is not finite either was handed bad inputs.
        judged = [(probed, reading.error) for probed, reading in readings if math.isfinite(reading.exact_size)]
        if not output_finite and all(math.isfinite(error) for _, error in judged):
            return [(probed, math.nan) for probed, _ in readings]  # no sampled row shows where it began
        return [(probed, error) for probed, error in judged if not error <= self.max_error]

    def approve(self, readings: list[tuple[Probed, Reading]], step: int) -> None:
        for (layer, rung, scale), reading in readings:
            layer.passed = (rung, step // layer.interval)
            layer.lowest, layer.highest = min(layer.lowest, scale), max(layer.highest, scale)
            if math.isfinite(reading.error):
                self.errors.append(reading.error)

    def demote(self, culprits: list[tuple[Probed, float]], step: int) -> None:
        for (layer, rung, _), error in culprits:
            layer.rung = rung + 1
            shown = error if math.isfinite(error) else None
            self.demoted.append({"block": layer.block, "to": LADDER[layer.rung], "step": step + 1, "error": shown})

    def defer(self, probes: list[Mended]) -> None:
        for probe in probes:
            probe.probed[0].unread.append(probe)

    def settle(self, layer: Layer) -> None:
        """Acts on the layer's unread probes. By the layer's next call they have arrived, so this stalls nothing."""
        for probe in layer.unread:
            readings = [probe.read()]
            if culprits := self.culprits(readings, output_finite=True):
                self.demote(culprits, probe.step)
                self.replaced.append(probe.outcome)
            else:
                self.approve(readings, probe.step)
        layer.unread.clear()

    def finish(self) -> bool:
        """Reads all that is still unread, and says whether every probed model call had a finite output."""
        for layers in self.lanes.values():
            for layer in layers.values():
                self.settle(layer)
        return all(math.isfinite(total.read()) for total in self.output_sums)
