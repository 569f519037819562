"""Watches a stock sampler run, and measures what INT8 would do to each of its attention calls."""

import math
import threading

import torch
from torch import Tensor

from ... import kernel
from ...kernel.contract.errors import is_out_of_memory
from ...kernel.policy import Call, Declined, Detour, Place, Policy, Route, Settings, Site, probe
from .findings import SCALES, Figures, Findings

ROWS = 256  # every other one is held out
ERROR_AND_GAIN = [probe.Reading._fields.index(name) for name in ("worst", "gain")]


class Calibrator:
    def __init__(self, settings: Settings, findings: Findings) -> None:
        self._policy = Policy(settings)
        self.tally = self._policy.tally
        self._findings = findings
        self._lock = threading.Lock()  # ComfyUI samples on one thread per GPU

    def begin(self, sigmas: Tensor) -> float:
        return float(f"{float(sigmas.flatten()[0]):.6g}")

    def attend(self, sigma: float, place: Place, call: Call, backend: str) -> Declined:
        """It declines every call."""
        if (block := place.block) is None:
            answer = Declined("the model has no blocks that can be numbered")
        elif isinstance(route := self._policy.choose(Site(block), call), Declined):
            answer = route
        else:
            try:
                figures = self._measure(call)
            except kernel.AttentionError as error:
                answer = Declined(str(error))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                answer = Declined(Detour.MEMORY.value)
            else:
                with self._lock:
                    self._findings.record(sigma, block, figures)
                return Declined("calibrating")
        self.tally.declined(answer.reason, call.shape, backend)
        return Declined(answer.reason)

    def _measure(self, call: Call) -> Figures:
        rows = probe.sample_rows(call.q.shape[2], ROWS, seed=0)
        sample = probe.with_rows(call, torch.tensor(rows, device=call.q.device))
        exact, v_mean = kernel.exact_attention(*sample[:4], scale=sample.scale), probe.mean_value(call)
        halves = (slice(0, None, 2), slice(min(1, len(rows) - 1), None, 2))
        routes = (Route(precision, scale) for precision in kernel.PRECISIONS for scale in SCALES)
        results = (self._policy.engine.run(route, sample)[0] for route in routes)
        readings = [
            probe.compare(result[:, :, half], exact[:, :, half], v_mean) for result in results for half in halves
        ]
        figures = torch.stack(readings).nan_to_num(math.inf, math.inf).cpu()[:, ERROR_AND_GAIN]
        return figures.view(-1, len(SCALES), 2, 2).numpy()
