"""What the node's settings mean at each noise level of a sampler run."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...kernel.policy import Site
from ..schedules.profile import Profile
from ..schedules.scales import ScaleList
from ..schedules.schedule import Schedule
from .noise import NoiseRange

DEFAULT_WARM_UP = 0.2


@dataclass(frozen=True)
class NoiseSettings:
    """The settings that depend on the noise level."""

    start_percent: float = 0.0
    end_percent: float = 1.0
    warm_up: float | None = None  # None without sparsity
    schedule: Schedule | None = None
    profile_scales: bool = True

    @property
    def windowed(self) -> bool:
        return self.start_percent > 0 or self.end_percent < 1


class Sites:
    def __init__(self, by_noise: NoiseSettings, noise: NoiseRange, sigmas: list[float]) -> None:
        self.step = -1  # counts guided predictions, since samplers differ in what they report as a step
        self._by_noise = by_noise
        self._noise = noise
        self._sigmas = sigmas

    def window(self) -> list[int] | None:
        """The first and last step in the window, from 1. Empty if it holds none, and None if there is no window."""
        if not self._by_noise.windowed:
            return None
        steps = [step for step, sigma in enumerate(self._sigmas[:-1], 1) if self._in_window(sigma)]
        return steps and [steps[0], steps[-1]]

    def at(self, sigmas: Tensor) -> Callable[[int | None], Site]:
        """Each block's site in one model call."""
        by_noise, schedule, step = self._by_noise, self._by_noise.schedule, max(self.step, 0)
        if not by_noise.windowed and schedule is None and by_noise.warm_up is None:
            return lambda block: Site(block, step)  # without reading the level, which waits for the GPU
        sigma = float(sigmas.flatten()[0])
        site = Site(None, step, self._in_window(sigma), self._is_warming_up(sigma), sigma)
        if isinstance(schedule, ScaleList):
            site = site._replace(k_range=schedule.scales[self._noise.bin(sigma, len(schedule.scales))])
        level = schedule.nearest(sigma) if isinstance(schedule, Profile) else None

        def site_of(block: int | None) -> Site:
            if level is None or block is None:
                return site._replace(block=block)
            scale = level.scales[block] if by_noise.profile_scales else 1.0
            return site._replace(block=block, k_range=scale, least=level.precisions[block])

        return site_of

    def _in_window(self, sigma: float) -> bool:
        start, end = self._by_noise.start_percent, self._by_noise.end_percent
        return not self._by_noise.windowed or (
            start < end and self._noise.sigma(end) <= sigma <= self._noise.sigma(start)
        )

    def _is_warming_up(self, sigma: float) -> bool:
        if self._by_noise.warm_up is None:
            return False
        return self.step < 1 or sigma > self._sigmas[1] or self._noise.is_before(sigma, self._by_noise.warm_up)
