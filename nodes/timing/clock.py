"""Points in time on the device that samples."""

import sys
import time
from typing import Any, Protocol

import torch


class Mark(Protocol):
    """The part of torch.cuda.Event that timing uses."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class HostMark:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostMark") -> float:
        return (end.seconds - self.seconds) * 1000


class HostClock:
    """For the CPU, and for accelerators without CUDA events, whose queue must drain before each mark."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = device.type.upper()
        self.drains = device.type in ("mps", "xpu")
        # A generous estimate of the seconds that timing one interval costs.
        self.interval_cost = 2e-3 if self.drains else 0.0

    def mark(self) -> Mark:
        if self.drains:
            torch.accelerator.synchronize()
        return HostMark()

    def can_mark(self) -> bool:
        return True

    def peak_memory(self) -> int | None:
        return None


class CudaClock:
    """Events in the current stream: a mark never waits for the GPU."""

    interval_cost = 40e-6

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(device)
        torch.cuda.reset_peak_memory_stats(device)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def can_mark(self) -> bool:
        # An event recorded into a CUDA graph has no time.
        return not torch.cuda.is_current_stream_capturing()

    def peak_memory(self) -> int | None:
        # Newer ComfyUI gives some models an allocator of its own, which torch's counter does not see.
        if getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPH_USED", False):
            return None
        return torch.cuda.max_memory_allocated(self.device)


Clock = HostClock | CudaClock


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else HostClock(device)
