"""Decides when a layer is probed, and moves layers that are over max_error to a more exact route."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from .probe import Reading, Transfer
from .profile import LADDER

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
    unread: "tuple[Probed, Transfer, int] | None" = None  # a probe that mended its own result, and its step

    def is_due(self, rung: int, scale: float, step: int) -> bool:
        return self.passed != (rung, step // self.interval) or not self.lowest <= scale <= self.highest


Probed = tuple[Layer, int, float]  # with the rung and the scale that it ran at


class Guard:
    def __init__(self, max_error: float, steps: int, every_step: bool = False) -> None:
        self.max_error = max_error
        self.every_step = every_step
        self._longest_interval = 1 if every_step else max(1, math.ceil(steps / 2))
        # A lane is one conditioning branch on one device. Lanes share nothing, so thread timing changes no result.
        self.lanes: defaultdict[Hashable, dict[Hashable, Layer]] = defaultdict(dict)
        self.errors: list[float] = []  # of the probes that passed
        self.demoted: list[dict[str, Any]] = []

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

    def defer(self, probes: list[tuple[Probed, Transfer]], step: int) -> None:
        for probed, transfer in probes:
            probed[0].unread = (probed, transfer, step)

    def settle(self, layer: Layer) -> None:
        """Acts on the layer's unread probe. By the layer's next call it has long arrived, so this stalls nothing."""
        if layer.unread:
            (probed, transfer, step), layer.unread = layer.unread, None
            readings = [(probed, Reading(*transfer.read()))]
            if culprits := self.culprits(readings, output_finite=True):
                self.demote(culprits, step)
            else:
                self.approve(readings, step)

    def settle_all(self) -> None:
        for layers in self.lanes.values():
            for layer in layers.values():
                self.settle(layer)
