"""Noise levels, and where they lie in a model's whole denoising range."""

import bisect
import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

# Schedulers round their steps to a table of 1000 levels, which can leave a step just short of its own bin.
ROUNDING = 0.002


class NoiseRange:
    def __init__(self, model_sampling: Any) -> None:
        self._source = model_sampling

    @cached_property
    def _sampling(self) -> Any:
        return copy.deepcopy(self._source).cpu()  # a look-up in the model's own tables would wait for the GPU

    def sigma(self, percent: float) -> float:
        """ComfyUI's meaning of a percentage, rounded as the sampler's float32 levels are."""
        return float(np.float32(float(self._sampling.percent_to_sigma(percent))))

    def is_before(self, sigma: float, percent: float) -> bool:
        """Whether `sigma` is clearly noisier than that point of the range."""
        return percent > 0 and sigma > self.sigma(percent - min(ROUNDING, percent / 2))

    def percent(self, sigma: float) -> float:
        """Where `sigma` lies in the range, to a thousandth."""
        return bisect.bisect(range(1000), False, key=lambda level: sigma >= self.sigma((level + 0.5) / 1000)) / 1000

    def bin(self, sigma: float, count: int) -> int:
        """Which of `count` equal parts of the range holds `sigma`, from 0 at pure noise."""
        slack = min(ROUNDING, 0.25 / count)
        return bisect.bisect(range(1, count), False, key=lambda edge: sigma > self.sigma(edge / count - slack))


class Part(NamedTuple):
    """A sampler's steps as a part of the whole schedule, of which ComfyUI shows a sampler only its own slice.

    The slice's two ends are placed by their noise levels, and the other steps are taken to be as wide as its own.
    """

    sigmas: list[float]
    start: float
    width: float  # of one step

    @classmethod
    def of(cls, sigmas: list[float], noise: NoiseRange) -> "Part":
        start, end = noise.percent(max(sigmas)), noise.percent(min(sigmas))
        return cls(sigmas, start, max(end - start, 0.001) / max(len(sigmas) - 1, 1))

    @property
    def before(self) -> int:
        return round(self.start / self.width)

    def step_at(self, sigma: float) -> int:
        """The sampler's step that holds this level. Some samplers evaluate between their levels."""
        return sum(sigma <= level * (1 + 1e-5) for level in self.sigmas[1:-1])

    def span(self, index: int) -> tuple[float, float]:
        return min(self.start + index * self.width, 1), min(self.start + (index + 1) * self.width, 1)

    def left(self, index: int) -> int:
        """The steps to the end of the whole schedule, this one included."""
        return max(round((1 - self.start) / self.width), len(self.sigmas) - 1) - index
