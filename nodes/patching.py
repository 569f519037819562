"""What the attention, schedule and calibration nodes share: their common inputs, and what stock attention is."""

from typing import Any

import comfy.ops
from comfy_api.latest import io
from torch.nn.attention import SDPBackend

from ..kernel.policy import ENGINES
from .host import advanced

ScheduleLink = io.Custom("INT8_SCHEDULE")


def stock_backends() -> tuple[SDPBackend, ...]:
    """The order in which ComfyUI has SDPA try its backends. Empty where it leaves that to torch."""
    return tuple(getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", ()))


def min_tokens_input() -> Any:
    return io.Int.Input(
        "min_tokens",
        default=0,
        min=0,
        max=1 << 20,
        tooltip="Calls with fewer queries or keys than this stay on stock attention. "
        "0 is automatic: INT8 is used wherever it is faster on your card.",
    )


def engine_input() -> Any:
    return advanced(
        io.Combo.Input(
            "engine",
            options=list(ENGINES),
            default="auto",
            tooltip='"auto" runs the CUDA kernel. "reference" does the same arithmetic slowly in plain PyTorch, '
            "on any device, to try a workflow without a supported GPU.",
        )
    )
