"""What the node's settings mean at each noise level of a sampler run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...kernel.policy import Call, Declined, Detour, Place, Policy, Settings, Site
from ..schedules.profile import Level, Profile
from ..schedules.scales import ScaleList
from ..schedules.schedule import Schedule
from .noise import NoiseRange, Part


@dataclass(frozen=True)
class NoiseSettings:
    """The settings that depend on the noise level."""

    start_percent: float = 0.0
    end_percent: float = 1.0
    warm_up: float = 0.0
    dense_last_steps: int = 0
    schedule: Schedule | None = None
    profile_scales: bool = True

    @property
    def windowed(self) -> bool:
        return self.start_percent > 0 or self.end_percent < 1


Step = tuple[Site, Level | None]  # what the blocks of one model call share, and the profile's entries for them


class Sites:
    """The hook's listener: it hands each call to the policy, with its site."""

    def __init__(
        self, settings: Settings, by_noise: NoiseSettings, noise: NoiseRange, sigmas: list[float], seed: int
    ) -> None:
        self._part = Part.of(sigmas, noise) if settings.tolerance else None
        self._policy = Policy(settings, len(sigmas) - 1, seed, first_step=self._part.before if self._part else 0)
        self.tally = self._policy.tally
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

    def count_step(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self.step += 1
        return executor(*args, **kwargs)

    def begin(self, sigmas: Tensor) -> Step:
        by_noise, schedule, step = self._by_noise, self._by_noise.schedule, max(self.step, 0)
        if not by_noise.windowed and schedule is None and self._part is None:
            return Site(None, step), None  # without reading the level, which waits for the GPU
        sigma = float(sigmas.flatten()[0])
        site = Site(None, step, self._in_window(sigma))
        if self._part is not None:
            self.tally.drawn(sigmas.device)  # ComfyUI's allocator wants nothing that outlives a block made in one
            index = self._part.step_at(sigma)
            site = site._replace(dense=self._why_dense(sigma, self._part.left(index)), span=self._part.span(index))
        if isinstance(schedule, ScaleList):
            site = site._replace(k_range=schedule.scales[self._noise.bin(sigma, len(schedule.scales))])
        return site, schedule.nearest(sigma) if isinstance(schedule, Profile) else None

    def attend(self, step: Step, place: Place, call: Call, backend: str) -> Tensor | Declined:
        (site, level), block = step, place.block
        if level is not None and block is not None:
            scale = level.scales[block] if self._by_noise.profile_scales else 1.0
            site = site._replace(k_range=scale, least=level.precisions[block])
        return self._policy.attend(site._replace(block=block, layer=place.layer), call, backend)

    def _in_window(self, sigma: float) -> bool:
        start, end = self._by_noise.start_percent, self._by_noise.end_percent
        return not self._by_noise.windowed or (
            start < end and self._noise.sigma(end) <= sigma <= self._noise.sigma(start)
        )

    def _why_dense(self, sigma: float, steps_left: int) -> Detour | None:
        if self._noise.is_before(sigma, self._by_noise.warm_up):
            return Detour.WARM_UP
        return Detour.LAST_STEPS if steps_left <= self._by_noise.dense_last_steps else None
