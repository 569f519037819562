"""What the attention, schedule and calibration nodes share: their common inputs, and what stock attention is."""

from typing import Any

import comfy.ops
import torch
from comfy_api.latest import io
from torch.nn.attention import SDPBackend

from ..kernel.policy import ENGINES
from .host import advanced

ScheduleLink = io.Custom("INT8_SCHEDULE")


def stock_is_flash() -> bool:
    """Whether ComfyUI asks SDPA for FlashAttention-2 first, and this build of torch has it."""
    order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])
    return order[:1] == [SDPBackend.FLASH_ATTENTION] and torch.backends.cuda.is_flash_attention_available()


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
