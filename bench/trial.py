"""One kernel on one problem: the check, the timed rounds, and what a failure costs."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import meters
from .contenders import Contender, Unsupported, Variant, describe
from .problem import Problem
from .results import Cell, Timing

# Peers get more room, so that a coarser 8-bit kernel is never dropped from the ranking in our favour.
ERROR_LIMITS = {"ours": 0.05, "dense": 0.10}
ROUND_MS = 25.0
# More launches than the driver's queue holds would make the host wait, and count as host time.
MAX_CALLS_PER_ROUND = 100
# Past this many scores, the unfused steps take seconds a call.
MAX_UNFUSED_SCORES = 2**31


class DeviceLost(Exception):
    """A kernel left CUDA in an error state, which only a new process clears."""


def require_device(device: torch.device, culprit: str, case: str) -> None:
    """After a failure, find out whether CUDA still works."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise DeviceLost(f"{culprit} crashed the GPU on {case}: {describe(error)}") from error


class Trial:
    def __init__(self, contender: Contender, problem: Problem) -> None:
        self.contender = contender
        self.problem = problem
        self.cell = Cell(contender.name, contender.kind)
        self._device = problem.device
        self._arguments = (problem.q, problem.k, problem.v, problem.shape.causal)
        self._calls_per_round = 1
        self._samples_ms: list[float] = []
        self._host_us: list[float] = []

    @property
    def accepted(self) -> bool:
        return self.cell.status in ("PASS", "APPROX")

    def check(self) -> None:
        cell = self.cell
        with self._contained():
            # A kernel that skips part of its output must not inherit the last kernel's answer from freed memory.
            torch.full_like(self.problem.q, torch.nan)
            cell.errors = self.problem.errors(self._call())
            if cell.errors is None:
                cell.status, cell.detail = "FAIL", "the result is not finite"
            elif cell.kind == "approximate":
                cell.status = "APPROX"
            elif cell.errors.worst_head_l2 > ERROR_LIMITS[cell.kind]:
                cell.status = "FAIL"
                cell.detail = f"a head's error is {cell.errors.worst_head_l2:.1%}, over {ERROR_LIMITS[cell.kind]:.0%}"
            else:
                cell.status = "PASS"

    def warm_up(self) -> None:
        with self._contained():
            if self._device.type == "cuda":
                self.cell.peak_bytes = meters.peak_bytes(self._call)
            milliseconds, _ = meters.time_calls(self._call, 1, self._device)
            self._calls_per_round = min(int(ROUND_MS / milliseconds) + 1, MAX_CALLS_PER_ROUND)

    def time_round(self) -> None:
        with self._contained():
            milliseconds, host_us = meters.time_calls(self._call, self._calls_per_round, self._device)
            self._samples_ms.append(milliseconds)
            self._host_us.append(host_us)
            self.cell.timing = Timing.of(self._samples_ms, self._host_us)

    def attribute(self, variant: Variant) -> None:
        """Split our time into stages, and time the same steps unfused. A failure here leaves the timing standing."""
        try:
            self.cell.stages_ms = meters.stages_ms(variant.kernel, self._call)
            if self.problem.shape.scores <= MAX_UNFUSED_SCORES:
                unfused = functools.partial(variant.unfused, *self._arguments)
                self.cell.unfused_ms = min(meters.time_calls(unfused, 1, self._device)[0] for _ in range(2))
        except Exception as error:
            self.cell.detail = f"stages or unfused steps were not timed: {describe(error)}"
            require_device(self._device, self.cell.name, self.problem.shape.name)

    def _call(self) -> torch.Tensor:
        return self.contender.attention(*self._arguments)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Turn a kernel's failure into the status of its cell."""
        try:
            # A forced SDPA backend warns about every other backend before it refuses a shape.
            with warnings.catch_warnings(), self.contender.context():
                warnings.simplefilter("ignore")
                yield
        except Unsupported as reason:
            self.cell = Cell(self.cell.name, self.cell.kind, "SKIP", str(reason))
        except torch.OutOfMemoryError:
            self.cell = Cell(self.cell.name, self.cell.kind, "OOM", "out of memory")
        except Exception as error:
            self.cell = Cell(self.cell.name, self.cell.kind, "ERROR", describe(error))
            require_device(self._device, self.cell.name, self.problem.shape.name)
