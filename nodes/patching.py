"""What the attention, schedule and calibration nodes share: a way into a sampler run, and parts of their schemas."""

from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch.nn.attention import SDPBackend

from ..kernel.policy import ENGINES
from .host import advanced
from .sampling.hook import KEY

ScheduleLink = io.Custom("INT8_SCHEDULE")


def with_wrapper(model: Any, wrapper: Callable[..., Any]) -> Any:
    """A clone whose sampler runs go through `wrapper`, in place of that of an earlier node of ours."""
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper)
    return clone


def stock_is_flash() -> bool:
    """Whether ComfyUI asks SDPA for FlashAttention-2 first, and this build of torch has it."""
    order = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])
    return order[:1] == [SDPBackend.FLASH_ATTENTION] and torch.backends.cuda.is_flash_attention_available()


def with_lasting_panel(schema: io.Schema) -> io.Schema:
    """Has ComfyUI send a cached node's panel data again. 0.3.64 refuses the keyword but ignores the attribute."""
    schema.has_intermediate_output = True
    return schema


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
