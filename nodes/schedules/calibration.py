"""Watches a stock sampler run and finds each block's best scale and cheapest precision at each noise level."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import kernel
from ..routing.call import Call
from ..routing.engine import Engine, Plan
from ..routing.evaluation import Evaluation
from ..routing.hook import Hook
from ..routing.probe import sample_rows, worst_head
from .profile import STOCK, Level, ModelId, Profile

SCALES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)
ROWS = 256  # every other one is held out
CLEARLY_BETTER = 0.95

Entry = tuple[float, str, float | None]  # a block's scale, precision and error in a Level
UNMEASURED: Entry = (1.0, kernel.PRECISIONS[0], None)


def decide(errors: np.ndarray, budget: float) -> tuple[float, str]:
    """A scale and a precision, from errors of shape [precision, scale, fitted or held-out rows]."""
    for precision, table in zip(kernel.PRECISIONS, errors, strict=True):
        fitted, held_out = table.T
        best = int(fitted.argmin())
        if not held_out[best] < CLEARLY_BETTER * held_out[0]:
            best = 0
        if table[best].max() <= budget:
            return SCALES[best], precision
    return 1.0, STOCK


class MeasuredEvaluation(Evaluation):
    def __init__(self, calibrator: "Calibrator") -> None:
        super().__init__(calibrator.engine, calibrator.block_numbers, kernel.PRECISIONS[0])
        self.errors: list[tuple[int, Tensor]] = []
        self._pause_allocations = calibrator.pause_allocations

    def run(self, plan: Plan, call: Call) -> None:
        with self._pause_allocations():
            sample = call.rows(sample_rows(call.q.shape[2], ROWS))
            results = []
            for precision in kernel.PRECISIONS:
                for scale in SCALES:
                    result = self.engine.run(plan, sample, precision, scale)
                    if result is None:
                        self.outcomes.append((str(plan.refusals[precision]), plan.shape))
                        return
                    results.append(result)
            exact = kernel.exact_attention(*sample[:4], scale=sample.scale)
            halves = (slice(0, None, 2), slice(min(1, exact.shape[2] - 1), None, 2))
            errors = [worst_head(result[:, :, half], exact[:, :, half])[0] for result in results for half in halves]
            self.errors.append((self.cursor.block, torch.stack(errors)))


class Calibrator(Hook):
    def __init__(
        self, engine: Engine, model: ModelId, budget: float, on_progress: Callable[[Profile], None], **host: Any
    ) -> None:
        super().__init__(engine, **host)
        self._model = model
        self._budget = budget
        self._on_progress = on_progress
        self._errors: dict[tuple[float, int], np.ndarray] = {}  # by sigma and block, the worst of its calls
        self._entries: dict[float, dict[int, Entry]] = {}
        self._lock = threading.Lock()

    def evaluate(self, forward: Callable[..., Tensor], x: Tensor, sigma: Tensor, options: dict[str, Any]) -> Tensor:
        evaluation = MeasuredEvaluation(self)
        output = forward(evaluation)
        self.tally.add(evaluation.outcomes)
        level = float(f"{float(sigma.flatten()[0]):.6g}")
        with self._lock:
            if evaluation.errors:
                blocks, errors = zip(*evaluation.errors, strict=True)
                figures = torch.stack([part.to(x.device) for part in errors]).nan_to_num(math.inf, math.inf).cpu()
                for block, table in zip(blocks, figures.view(len(blocks), -1, len(SCALES), 2).numpy(), strict=True):
                    self._record(level, block, table)
            self._on_progress(self.profile())
        return output

    def profile(self) -> Profile:
        if not self._entries:
            reasons = sorted({row["reason"].rstrip(".") for row in self.tally.as_dict()["declined"]})
            raise ValueError(
                f"There is nothing to calibrate: {'; '.join(reasons) or 'no attention call reached the node'}. "
                'Set engine to "reference" to calibrate without the kernel, or min_tokens to 1 to include short calls.'
            )
        blocks = range(len(self.block_numbers))
        levels = (
            Level(sigma, *zip(*(entries.get(block, UNMEASURED) for block in blocks), strict=True))
            for sigma, entries in sorted(self._entries.items(), reverse=True)
        )
        return Profile(self._model, self._budget, tuple(levels))

    def _record(self, sigma: float, block: int, errors: np.ndarray) -> None:
        worst = self._errors[sigma, block] = np.maximum(self._errors.get((sigma, block), errors), errors)
        plain = float(worst[0, 0].max())
        shown = round(plain, 5) if math.isfinite(plain) else None
        self._entries.setdefault(sigma, {})[block] = (*decide(worst, self._budget), shown)
