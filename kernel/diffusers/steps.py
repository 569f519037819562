"""How far a pipeline is in its run. It reads only the scheduler's Python values: reading a timestep would wait."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..policy import Detour, Site

# Without a scheduler there are no runs, and the guard measures as often as in a run of this length.
ENDLESS = range(20)


class Steps:
    def __init__(
        self,
        pipeline: Any = None,
        scales: Sequence[float] | Tensor | None = None,
        start: float = 0.0,
        end: float = 1.0,
        warm_up: float | None = None,
        dense_last: int = 0,
    ) -> None:
        self._dense_last = dense_last
        self._pipeline, self._start, self._end, self._warm_up = pipeline, start, end, warm_up
        try:
            self._scales = [] if scales is None else [float(scale) for scale in scales]
        except (TypeError, ValueError) as error:
            raise ValueError(f"timestep_scales is {scales!r}, and must be a list of numbers.") from error
        for index, scale in enumerate(self._scales):
            if not 0 < scale < math.inf:
                raise ValueError(f"timestep_scales[{index}] is {scale}, and must be positive and finite.")
        if start > end:
            raise ValueError(f"start_percent is {start}, and must not be after end_percent, {end}.")
        self._counting_scheduler()

    def timesteps(self) -> Any:
        """A scheduler makes them anew for each run, so their identity tells one run from the next."""
        timesteps = getattr(getattr(self._pipeline, "scheduler", None), "timesteps", None)
        return ENDLESS if timesteps is None else timesteps

    def site(self, block: int | None, earlier_calls: int) -> Site:
        """Where the scheduler does not count steps, a layer's earlier calls in the run stand in for them."""
        scheduler = self._counting_scheduler()
        if scheduler is None:
            return Site(block, earlier_calls)
        count, begin = len(self.timesteps()), getattr(scheduler, "begin_index", None) or 0
        step = min(begin if scheduler.step_index is None else scheduler.step_index, count - 1)
        window = range(max(begin, _whole_steps(self._start, count)), _whole_steps(self._end, count))
        dense = Detour.LAST_STEPS if count - step <= self._dense_last else None
        if step < window.start + _whole_steps(self._warm_up or 0, len(window)):
            dense = Detour.WARM_UP
        k_range = self._scales[step * len(self._scales) // count] if self._scales else 1.0
        return Site(block, step, step in window, dense, (step / count, (step + 1) / count), k_range)

    def _counting_scheduler(self) -> Any:
        scheduler = getattr(self._pipeline, "scheduler", None)
        if hasattr(scheduler, "step_index"):
            return scheduler
        if self._scales or (self._start, self._end, self._warm_up) != (0, 1, None):
            raise ValueError(
                "timestep_scales, start_percent, end_percent and sparsity need a pipeline whose scheduler has a "
                "step_index, as the Euler, DPM-Solver and UniPC schedulers do."
            )
        return None


def _whole_steps(share: float, steps: int) -> int:
    return math.ceil(round(share * steps, 6))  # 0.2 * 15 is a little over 3
