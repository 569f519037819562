"""Estimates the time spent in attention by timing some of the calls.

Timing every call would cost an SD1.5 step several percent. Calls are grouped by shape, and a timed call stands for
itself and for the untimed calls of that shape that follow it.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...kernel import record_stages
from .clock import Clock, Mark

# The part of a step that may go to timing attention calls.
BUDGET = 0.003
# Assumed until a step shows the real rate: about SD1.5 on a fast card.
INITIAL_CALLS_PER_SECOND = 2000

Shape = tuple[torch.Size, torch.Size]


@dataclass
class Sample:
    start: Mark
    end: Mark
    stages: list[tuple[str, Mark, Mark]]
    limit: int  # the most calls that it may stand for
    calls: int = 1


class AttentionSampler:
    def __init__(self, clock: Clock, split_stages: bool) -> None:
        self.clock = clock
        self._stages: Callable[[], Any] = record_stages if split_stages else lambda: nullcontext([])
        self.calls = 0
        self.values = 0  # of all calls' Q and K
        self._samples: list[Sample] = []
        self._latest: dict[Shape, Sample] = {}
        # Uneven gaps, so that the timed calls are not always the same layers.
        self._random = random.Random(0)
        self.pace(INITIAL_CALLS_PER_SECOND)

    def pace(self, calls_per_second: float) -> None:
        """Sets the mean gap between timed calls so that they stay within the budget."""
        self._gap = max(1, math.ceil(calls_per_second * self.clock.interval_cost / BUDGET))

    def cut(self) -> list[Sample]:
        """The samples since the last cut. Later calls are not added to them."""
        samples, self._samples, self._latest = self._samples, [], {}
        return samples

    def shape_of(self, q: torch.Tensor, k: torch.Tensor) -> Shape | None:
        """None on the other devices of a multi-GPU run, which work in their own threads beside the timed one."""
        return (q.shape, k.shape) if q.device == self.clock.device else None

    def call(self, shape: Shape | None, backend: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if shape is None:
            return backend(*args, **kwargs)
        self.calls += 1
        self.values += shape[0].numel() + shape[1].numel()
        latest = self._latest.get(shape)
        if latest is not None and latest.calls < latest.limit:
            latest.calls += 1
            return backend(*args, **kwargs)
        if not self.clock.can_mark():
            return backend(*args, **kwargs)

        with self._stages() as stages:
            start = self.clock.mark()
            result = backend(*args, **kwargs)
            sample = Sample(start, self.clock.mark(), stages, limit=self._random.randint(1, 2 * self._gap - 1))
        self._latest[shape] = sample
        self._samples.append(sample)
        return result


def summarize_attention(samples: list[Sample], elapsed_ms: float, mean_step_ms: float) -> dict[str, Any] | None:
    """Attention's part of a mean step, from the samples of a stretch that took `elapsed_ms`."""
    if not samples:
        return None
    total_ms = sum(sample.start.elapsed_time(sample.end) * sample.calls for sample in samples)
    # An estimate from a few slow calls can pass the whole.
    elapsed_ms = max(elapsed_ms, total_ms)
    stage_ms: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        for name, start, end in sample.stages:
            part = "kernel" if name == "attention" else "quantization"  # which includes a sparse call's draw
            stage_ms[part] += start.elapsed_time(end) * sample.calls / elapsed_ms * mean_step_ms
    return {
        "share": total_ms / elapsed_ms,
        "ms_per_step": total_ms / elapsed_ms * mean_step_ms,
        "calls": sum(sample.calls for sample in samples),
        "timed_calls": len(samples),
        "quantization_ms_per_step": stage_ms["quantization"] if stage_ms else None,
        "kernel_ms_per_step": stage_ms["kernel"] if stage_ms else None,
    }
