"""What a sparse call is asked for, and how much error each step of a run can afford."""

from __future__ import annotations

from numbers import Integral, Real
from typing import NamedTuple

from .errors import AttentionError

TOLERANCES = {"balanced": 0.055, "aggressive": 0.15}

# A preset's tolerance halfway through a run of _STEPS steps, and the power of the run's progress that it follows.
# The first steps decide what is in the video, so the looser preset has to start about as tight.
_HALFWAY = {"balanced": 0.062, "aggressive": 0.18}
_POWER = {"balanced": 0.4, "aggressive": 0.75}
_STEPS = 20
# As a share of one's own tolerance. That may have been chosen for runs that began with dense steps.
_OWN_HALFWAY = 0.8
# An error costs the picture less the less of the range its step covers.
_WIDTH_POWER = 0.15
_NARROWEST = 1 / 50


class Sparsity(NamedTuple):
    tolerance: float
    density: float | None = None  # fixes the share of tiles, whatever their error
    seed: int = 0
    step: int = 0

    def check(self) -> None:
        _check_share("tolerance", self.tolerance, "a relative error")
        if self.density is not None and not (isinstance(self.density, (float, Real)) and 1e-6 <= self.density <= 1):
            raise AttentionError(f"density is {self.density!r}; it must be None or a share from 1e-6 to 1", "density")
        for name, value in (("seed", self.seed), ("step", self.step)):
            if not (isinstance(value, (int, Integral)) and 0 <= value < 2**63):
                raise AttentionError(f"{name} is {value!r}; it must be an integer from 0 to 2**63 - 1", name)


def tolerance_at(name: str | float, start: float, end: float) -> float:
    """The tolerance for a step that covers `start` to `end` of the denoising range, from 0 at pure noise to 1.

    `name` is one of TOLERANCES, or one's own tolerance, which applies in full only late in a run of many steps.
    """
    if isinstance(name, str) and name not in TOLERANCES:
        raise AttentionError(f"name is {name!r}; it must be one of {tuple(TOLERANCES)}, or a tolerance", "name")
    _check_share("start", start, "a part of the denoising range")
    _check_share("end", end, "a part of the denoising range")
    if start > end:
        raise AttentionError(f"start is {start}; it must not be after end, {end}", "start")
    if isinstance(name, str):
        return _HALFWAY[name] * _grade(_POWER[name], start, end)
    _check_share("name", name, "a preset, or a relative error")
    return name * min(_OWN_HALFWAY * _grade(max(_POWER.values()), start, end), 1)


def _grade(power: float, start: float, end: float) -> float:
    width = _STEPS * max(end - start, _NARROWEST)
    # In a run of few steps, even the last one shapes the picture.
    return (start + end) ** (power / max(width, 1)) / width**_WIDTH_POWER


def _check_share(name: str, value: float, meaning: str) -> None:
    if not (isinstance(value, (float, Real)) and 0 <= value <= 1):
        raise AttentionError(f"{name} is {value!r}; it must be {meaning} from 0 to 1", name)
