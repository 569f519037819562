"""Where a call is made, and the two answers that the policy gives."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from ..contract.tiles import PRECISIONS

STOCK = "stock"
LADDER = (*PRECISIONS, STOCK)  # from the cheapest to the most exact
EXACT_BACKEND = "pytorch"
SLOWER = "stock attention is faster at this size"


class Place(NamedTuple):
    """Where in the model a call is made."""

    block: int | None = None
    layer: tuple[str, int] = ("", 0)  # the module's name, and how many calls it has made since it was entered


class Detour(str, Enum):
    """Why a call did not take the route that the settings ask for."""

    SHORT = "too short for sparsity"
    DENSE_ONLY = "this kind of call cannot be sparse"
    WARM_UP = "warm-up"
    LAST_STEPS = "dense_last_steps"
    DENSE_BLOCK = "dense_blocks"
    PROFILE = "raised by the profile"
    OVER_BUDGET = "over the profile's error budget"
    GUARD = "over max_error"
    MEMORY = "out of memory"
    GRAPH = "captured in a CUDA graph"

    def __str__(self) -> str:
        return self.value


class Site(NamedTuple):
    """A call's place in the model and in the sampling run."""

    block: int | None = None
    step: int = 0  # from 0, and the same for every model call that goes into one guided prediction
    in_window: bool = True
    dense: Detour | None = None  # why this step skips nothing
    span: tuple[float, float] = (0.475, 0.525)  # the part of the whole schedule that the step covers
    k_range: float = 1.0
    least: str = LADDER[0]  # the cheapest entry of LADDER that a profile allows here
    layer: tuple[str, int] = ("", 0)  # as in Place


class Route(NamedTuple):
    precision: str
    k_range: float = 1.0
    tolerance: float = 0.0  # of sparse attention; 0 is dense
    seed: int = 0
    step: int = 0
    text_last: bool = False
    detour: str | None = None  # a Detour, or the kernel's own words

    @property
    def name(self) -> str:
        return f"sparse {self.precision}" if self.tolerance else self.precision


class Declined(NamedTuple):
    reason: str
    exact: bool = False  # the call needs PyTorch's own attention, whichever backend would otherwise run it
