"""Time and memory of a call on the current CUDA device, or time alone on the CPU."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

Call = Callable[[], object]
STAGE_CALLS = 5


class Stopwatch:
    """Adds up the time inside its `with` blocks, on the card's own timeline and with no wait, or on the CPU's clock."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def __enter__(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    def total_ms(self) -> float:
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        if not self._on_gpu:
            return 1e3 * sum(end - start for start, end in spans)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans)


def time_calls(call: Call, count: int, device: torch.device) -> tuple[float, float]:
    """Run `count` calls back to back. Returns milliseconds until one is done, and microseconds of host time for one."""
    if device.type != "cuda":
        seconds = _host_seconds(call, count)
        return 1e3 * seconds / count, 1e6 * seconds / count
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    seconds = _host_seconds(call, count)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count, 1e6 * seconds / count


def peak_bytes(call: Call) -> int:
    """The most memory that a call holds at once, its output included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def stages_ms(kernel: ModuleType, call: Call) -> dict[str, float]:
    """The median time in each of our kernel's stages. A stage may launch several times in one call."""
    recorded = []
    # The card is still busy with this call when the next is queued, so no stage waits for the host.
    call()
    for _ in range(STAGE_CALLS):
        with kernel.record_stages() as launches:
            call()
        recorded.append(list(launches))
    torch.cuda.synchronize()
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * STAGE_CALLS)
    for index, launches in enumerate(recorded):
        for name, start, end in launches:
            totals[name][index] += start.elapsed_time(end)
    return {name: statistics.median(times) for name, times in totals.items()}


def _host_seconds(call: Call, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - began
