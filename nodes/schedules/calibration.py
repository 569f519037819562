"""Watches a stock sampler run and finds each block's best scale and cheapest precision at each noise level."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ... import kernel
from ...kernel.policy import STOCK, Call, Declined, Policy, Route, Settings, Site, probe
from .profile import Level, ModelId, Profile

SCALES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)
ROWS = 256  # every other one is held out
CLEARLY_BETTER = 0.95
WORST = probe.Reading._fields.index("worst")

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


class Calibrator:
    def __init__(
        self, settings: Settings, model: ModelId, blocks: int, budget: float, on_progress: Callable[[Profile], None]
    ) -> None:
        self._policy = Policy(settings)
        self.tally = self._policy.tally
        self._model = model
        self._blocks = blocks
        self._budget = budget
        self._on_progress = on_progress
        self._errors: dict[tuple[float, int], np.ndarray] = {}  # by sigma and block, the worst of its calls
        self._entries: dict[float, dict[int, Entry]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def model_call(self, sigmas: Tensor) -> Iterator[Callable[[int | None, Call, str], Declined]]:
        """Gives the function that sees each attention call of one model call. It declines them all."""
        yield partial(self._watch, float(f"{float(sigmas.flatten()[0]):.6g}"))
        with self._lock:
            self._on_progress(self.profile())

    def profile(self) -> Profile:
        if not self._entries:
            reasons = sorted({row["reason"].rstrip(".") for row in self.tally.calls()["declined"]})
            raise ValueError(
                f"There is nothing to calibrate: {'; '.join(reasons) or 'no attention call reached the node'}. "
                'Set engine to "reference" to calibrate without the kernel, or min_tokens to 1 to include short calls.'
            )
        levels = (
            Level(sigma, *zip(*(entries.get(block, UNMEASURED) for block in range(self._blocks)), strict=True))
            for sigma, entries in sorted(self._entries.items(), reverse=True)
        )
        return Profile(self._model, self._budget, tuple(levels))

    def _watch(self, sigma: float, block: int | None, call: Call, backend: str) -> Declined:
        if block is None:
            answer = Declined("the model has no blocks that can be numbered")
        elif isinstance(route := self._policy.choose(Site(block), call), Declined):
            answer = route
        else:
            try:
                self._record(sigma, block, self._measure(call)[..., WORST])
                return Declined("calibrating")
            except kernel.AttentionError as error:
                answer = Declined(str(error))
        self.tally.declined(answer.reason, call.shape, backend)
        return Declined(answer.reason)

    def _measure(self, call: Call) -> np.ndarray:
        """[precision, scale, fitted or held-out rows, the worst, typical and gain of a Reading]."""
        rows = probe.sample_rows(call.q.shape[2], ROWS, seed=0)
        sample = probe.with_rows(call, torch.tensor(rows, device=call.q.device))
        exact, v_mean = kernel.exact_attention(*sample[:4], scale=sample.scale), probe.mean_value(call)
        halves = (slice(0, None, 2), slice(min(1, len(rows) - 1), None, 2))
        routes = (Route(precision, scale) for precision in kernel.PRECISIONS for scale in SCALES)
        results = (self._policy.engine.run(route, sample)[0] for route in routes)
        figures = [
            probe.compare(result[:, :, half], exact[:, :, half], v_mean) for result in results for half in halves
        ]
        return torch.stack(figures).nan_to_num(math.inf, math.inf).view(-1, len(SCALES), 2, 3).cpu().numpy()

    def _record(self, sigma: float, block: int, errors: np.ndarray) -> None:
        with self._lock:
            worst = self._errors[sigma, block] = np.maximum(self._errors.get((sigma, block), errors), errors)
            plain = float(worst[0, 0].max())
            shown = round(plain, 5) if math.isfinite(plain) else None
            self._entries.setdefault(sigma, {})[block] = (*decide(worst, self._budget), shown)
