"""Measures attention error on a sample of query rows, on the device and without waiting for it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Call
from .unquantized import is_plain, unquantized, unquantized_if

ROWS = 32
MAX_HELD_BYTES = 32 << 20
MAX_MENDED_BYTES = 64 << 20  # mending holds a second result, and beside a larger call a wait costs little


def sample_rows(queries: int, count: int, turn: int = 0) -> slice:
    """Up to `count` evenly spaced rows, as a slice because that needs no copy. Turn 0 includes the last row."""
    if queries <= count:
        return slice(None)
    stride = (queries - 1) // (count - 1)
    if stride > 2 and stride % 2 == 0:
        stride -= 1  # an even stride can stay in one column of the image
    span = stride * (count - 1) + 1
    start = (-1 - 7 * turn) % (queries - span + 1)
    return slice(start, start + span, stride)


def worst_head(result: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """For [..., batch, heads, rows, dim]: the largest relative L2 error of a head, and the largest exact norm."""
    error = torch.linalg.vector_norm(result - exact, dim=(-2, -1), dtype=torch.float32)
    size = torch.linalg.vector_norm(exact, dim=(-2, -1), dtype=torch.float32)
    return (error / size.clamp_min(1e-30)).amax((-2, -1)), size.amax((-2, -1))


def _stack(tensors: tuple[Tensor, ...]) -> Tensor:
    """torch.stack in one launch, which it only manages for contiguous tensors; ours are token-major."""
    return torch.cat([t.transpose(1, 2) for t in tensors]).transpose(1, 2).unflatten(0, (len(tensors), -1))


class Reading(NamedTuple):
    error: float
    exact_size: float  # not finite when the call's inputs were already spoiled


class Transfer:
    """Figures on their way to the host. Reading them waits only for the work that was queued before them."""

    def __init__(self, figures: Tensor) -> None:
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._arrival = torch.cuda.current_stream(figures.device).record_event() if figures.is_cuda else None

    def read(self) -> Any:
        if self._arrival:
            self._arrival.synchronize()
        return self._figures.tolist()


def can_mend(call: Call) -> bool:
    return call.q.nbytes <= MAX_MENDED_BYTES and is_plain(call)


def probe_and_mend(call: Call, result: Tensor, turn: int, max_error: float) -> Transfer:
    """A probe whose reading no one need wait for: the device itself overwrites a result that is over `max_error`."""
    rows = sample_rows(result.shape[2], ROWS, turn)
    error, size = worst_head(result[:, :, rows], unquantized(call.rows(rows)))
    error += 0 * result.sum(dtype=torch.float32)  # NaN unless every row is finite
    spoiled = ~(error <= max_error) & (size < math.inf)
    for item, exact in zip(result, unquantized_if(spoiled, call), strict=True):
        torch.where(spoiled, exact, item, out=item)
    return Transfer(torch.stack((error, size)))


class Probes:
    """The probes of one model call. Small launches are what a probe costs, so layers are compared in batches."""

    def __init__(self) -> None:
        self._held: dict[tuple, list[tuple[Any, Tensor, Tensor]]] = {}
        self._held_bytes = 0
        self._batches: list[tuple[tuple[Any, ...], Transfer]] = []
        self._sums: list[Transfer] = []
        self._unsent = False

    def add(self, key: Any, call: Call, result: Tensor, turn: int) -> None:
        rows = sample_rows(result.shape[2], ROWS, turn)
        exact = unquantized(call.rows(rows))
        # A copy, since the model may overwrite the result and should be able to free it.
        sample = result[:, :, rows].clone()
        self._held.setdefault((exact.shape, exact.dtype, exact.device), []).append((key, sample, exact))
        self._held_bytes += 2 * exact.nbytes
        self._unsent = True
        if self._held_bytes > MAX_HELD_BYTES:
            self._compare()

    def send(self, latest: Tensor) -> None:
        """Starts the readings so far on their way, with the sum of `latest`, which shows NaN in unsampled rows."""
        self._compare()
        self._sums.append(Transfer(latest.sum(dtype=torch.float32)))
        self._unsent = False

    def read(self, output: Tensor) -> tuple[list[tuple[Any, Reading]], bool]:
        """Every probe's reading, and False if NaN or infinity that they met has reached the model's output.

        If all were sent before the model call ended, the device still has the rest of that call to work on.
        """
        if self._unsent:
            self.send(output)
        signs = [total.read() for total in self._sums]
        readings: list[tuple[Any, Reading]] = []
        for keys, figures in self._batches:
            readings += zip(keys, map(Reading._make, figures.read()), strict=True)
        signs += (reading.exact_size for _, reading in readings)
        return readings, all(map(math.isfinite, signs)) or bool(output.isfinite().all())

    def _compare(self) -> None:
        for group in self._held.values():
            keys, samples, exacts = zip(*group, strict=True)
            self._batches.append((keys, Transfer(torch.stack(worst_head(_stack(samples), _stack(exacts)), dim=1))))
        self._held, self._held_bytes = {}, 0
