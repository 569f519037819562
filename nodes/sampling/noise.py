"""Noise levels, and where they lie in a model's whole denoising range."""

import bisect
import copy
from functools import cached_property
from typing import Any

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
        return sigma > self.sigma(percent - ROUNDING)

    def bin(self, sigma: float, count: int) -> int:
        """Which of `count` equal parts of the range holds `sigma`, from 0 at pure noise."""
        slack = min(ROUNDING, 0.25 / count)
        return bisect.bisect(range(1, count), False, key=lambda edge: sigma > self.sigma(edge / count - slack))
