"""Where a call is made, and the two answers that the policy gives."""

from __future__ import annotations

from typing import NamedTuple

from ..contract.tiles import PRECISIONS

STOCK = "stock"
LADDER = (*PRECISIONS, STOCK)  # from the cheapest to the most exact
EXACT_BACKEND = "pytorch"


class Place(NamedTuple):
    """Where in the model a call is made."""

    block: int | None = None
    layer: tuple[str, int] = ("", 0)  # the module's name, and how many calls it has made since it was entered


class Site(NamedTuple):
    """A call's place in the model and in the sampling run."""

    block: int | None = None
    step: int = 0  # from 0, and the same for every model call that goes into one guided prediction
    in_window: bool = True
    warming_up: bool = False  # too early in the run for sparse attention
    noise_level: float = 0.0
    k_range: float = 1.0
    least: str = LADDER[0]  # the cheapest entry of LADDER that a profile allows here
    layer: tuple[str, int] = ("", 0)  # as in Place


class Route(NamedTuple):
    precision: str
    k_range: float = 1.0
    tolerance: float = 0.0  # of sparse attention; 0 is dense
    seed: int = 0

    @property
    def name(self) -> str:
        return f"sparse {self.precision}" if self.tolerance else self.precision


class Declined(NamedTuple):
    reason: str
    exact: bool = False  # the call needs PyTorch's own attention, whichever backend would otherwise run it
