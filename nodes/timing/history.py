"""Finished runs, and which of them made a given latent.

ComfyUI caches each node's output by itself, so the latent at a report may come from any earlier prompt, and may outlive
the timer's own output. Runs are therefore kept for the whole process and found by a checksum of their result.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(eq=False)
class Timer:
    """What an INT8_TIMING link carries: one execution of a timer node."""

    node: str | None
    attention: str = "share"


@dataclass
class Run:
    timer: Timer
    checksum: int
    figures: dict[str, Any]


RUNS: deque[Run] = deque(maxlen=1024)


def checksum(samples: Any) -> int:
    """The same for a sampler's result and for the latent made of it, which may be moved, halved or unpacked."""
    parts = samples.unbind() if samples.is_nested else [samples]
    flat = torch.cat([part.detach().to(torch.float16).flatten(1) for part in parts], dim=1)
    return zlib.crc32(flat.cpu().numpy().data)


def find_run(timer: Timer, samples: Any, upstream: Mapping[str, bool]) -> tuple[Run, str] | None:
    """The run that made `samples`, and what identified it: "latent", or "sampler" if the latent was changed since.

    `upstream` has the ids of the nodes that the latent came through, nearest first, and whether each gets the timer's
    model now. An earlier run can have made the very same latent, but does not count once the timer is wired out.
    """
    distance = {node: index for index, node in enumerate(upstream)}
    any_timed = not upstream or any(upstream.values())

    def counts(run: Run) -> bool:
        return run.timer.node == timer.node and upstream.get(run.figures["sampler_node"], any_timed)

    def rank(run: Run) -> tuple[bool, int]:
        return run.timer is not timer, distance.get(run.figures["sampler_node"], len(distance))

    # The sort is stable: among equals the newest comes first.
    runs = sorted(filter(counts, reversed(RUNS)), key=rank)
    wanted = checksum(samples)
    for run in runs:
        if run.checksum == wanted:
            return run, "latent"
    if runs and runs[0].timer is timer and runs[0].figures["sampler_node"] in distance:
        return runs[0], "sampler"
    return None
