"""Timing of the kernel's launches, on request."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The launches that choose a sparse call's tiles, in their order.
SPARSE_STAGES = ("pool", "pick", "sample", "weigh", "spread", "draw", "order")

Stage = tuple[str, torch.cuda.Event, torch.cuda.Event]


class _Recording(threading.local):
    stages: list[Stage] | None = None


recording = _Recording()


@contextmanager
def recording_into(stages: list[Stage] | None) -> Iterator[None]:
    outer, recording.stages = recording.stages, stages
    try:
        yield
    finally:
        recording.stages = outer


@contextmanager
def record_stages() -> Iterator[list[Stage]]:
    """Collect (name, start event, end event) for each launch that this thread makes.

    The names are "statistics", "quantize" and "attention", before which a sparse call has SPARSE_STAGES.
    Long calls repeat them. Nothing is synchronized.
    """
    stages: list[Stage] = []
    with recording_into(stages):
        yield stages


def mark(device: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
