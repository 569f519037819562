"""How far a denoiser is in its schedule, counted from the timesteps that it is given."""

from __future__ import annotations

import inspect
import math
import traceback
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..policy import Detour, Site

ASSUMED_STEPS = 20  # where no scheduler tells their number
TRAINING_STEPS = 1000  # which a scheduler lists until it is set up for a run


@dataclass(frozen=True)
class StepSettings:
    scales: tuple[float, ...] = ()
    start: float = 0.0
    end: float = 1.0
    warm_up: float = 0.0
    dense_last: int = 0


class Timestep(NamedTuple):
    """Some models are given one for each frame or token."""

    mean: float = 0.0
    highest: float = 0.0


class Loop:
    """One loop over a schedule. A pipeline call has one for each chunk or stage."""

    def __init__(self, timestep: Timestep, scheduler: Any = None) -> None:
        self.timesteps = getattr(scheduler, "timesteps", None)  # a scheduler makes them anew for each loop
        self._seen = [timestep]
        is_set_up = self.timesteps is not None and len(self.timesteps) < TRAINING_STEPS
        listed = torch.as_tensor(self.timesteps).tolist() if is_set_up else []
        if listed[-1:] == [0] and not hasattr(scheduler, "betas"):  # some list the end, where no model is called
            listed.pop()
        levels = list(dict.fromkeys(listed))  # Heun lists each twice
        self.has_schedule, self.count, self._begin = bool(levels), len(levels) or ASSUMED_STEPS, 0
        # Image-to-image starts partway. Most flow models are given timesteps on another scale than the scheduler's.
        if timestep.highest > 1 and timestep.highest in levels:
            self._begin = levels.index(timestep.highest)
        elif 0 < (index := getattr(scheduler, "begin_index", None) or 0) < len(listed):
            self._begin = levels.index(listed[index])
        self._listed = listed
        self._level = self._level_of(scheduler, levels[self._begin] if levels else None)

    def _level_of(self, scheduler: Any, default: float | None) -> float | None:
        index: Any = getattr(scheduler, "step_index", None)
        return self._listed[index] if index in range(len(self._listed)) else default

    def follow(self, timestep: Timestep, scheduler: Any = None) -> bool:
        """False if the timestep has turned back, and so belongs to another loop."""
        seen = self._seen
        # A chunk that starts with finished frames can have a lower mean than the chunk before it ended on.
        if any((now - last) * (last - first) < 0 for now, last, first in zip(timestep, seen[-1], seen[0], strict=True)):
            return False
        # In bf16, neighbouring timesteps can be one number. A scheduler that keeps count still tells them apart.
        level = self._level_of(scheduler, self._level)
        if timestep != seen[-1] or level != self._level:
            seen.append(timestep)
        self._level = level
        return True

    def site(self, settings: StepSettings) -> Site:
        count, step, first = self.count, self._begin + len(self._seen) - 1, self._seen[0].mean
        travelled = abs(self._seen[-1].mean - first) / (TRAINING_STEPS if first > 1 else 1)
        place = min(step if self.has_schedule else int(round(travelled * count, 3)), count - 1)
        window = range(max(self._begin, _whole_steps(settings.start, count)), _whole_steps(settings.end, count))
        dense = Detour.LAST_STEPS if self.has_schedule and count - place <= settings.dense_last else None
        if place < window.start + _whole_steps(settings.warm_up, len(window)):
            dense = Detour.WARM_UP
        k_range = settings.scales[place * len(settings.scales) // count] if settings.scales else 1.0
        return Site(None, step, place in window, dense, (place / count, (place + 1) / count), k_range)


class Steps:
    """Shared by a pipeline's denoisers, which take turns in one loop."""

    def __init__(self, settings: StepSettings, pipeline: Any = None) -> None:
        self.settings = settings
        self.run: object = None  # the pipeline call, or else the loop
        self.loop: Loop | None = None
        self._pipeline = (
            weakref.ref(pipeline) if hasattr(pipeline, "scheduler") and hasattr(pipeline, "__weakref__") else None
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(Steps(self.settings))

    def scheduler_counts(self) -> bool:
        """Whether steps can be told apart without their timesteps."""
        return hasattr(getattr(self._pipeline and self._pipeline(), "scheduler", None), "step_index")

    def begin(self, timestep: Timestep) -> Site:
        """Before each model call."""
        pipeline, run = _pipeline_call() or (self._pipeline and self._pipeline(), None)
        scheduler, loop = getattr(pipeline, "scheduler", None), self.loop
        goes_on = loop and run in (None, self.run) and getattr(scheduler, "timesteps", None) is loop.timesteps
        if not (loop and goes_on and loop.follow(timestep, scheduler)):
            loop = self.loop = Loop(timestep, scheduler)
            self.run = run or loop
        return loop.site(self.settings)


def _pipeline_call() -> tuple[Any, object] | None:
    """The pipeline that is calling the model, and a token that lasts as long as that call.

    Diffusers has no hook for either, and a model may serve pipelines that `enable` never saw: copies, or `from_pipe`'s.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "__call__" and hasattr(pipeline := frame.f_locals.get("self"), "scheduler"):
            return pipeline, frame.f_locals.setdefault("_int8_attention_run", object())
    return None


def _whole_steps(share: float, steps: int) -> int:
    return math.ceil(round(share * steps, 6))  # 0.2 * 15 is a little over 3
