"""The errors that the kernel raises."""

from __future__ import annotations

import torch


class AttentionError(ValueError):
    """Bad or unsupported input, raised before anything is launched. `argument` names the argument at fault."""

    def __init__(self, message: str, argument: str = "q") -> None:
        super().__init__(message)
        self.argument = argument


class KernelUnavailable(AttentionError):
    """This machine cannot run the kernel, or this variant of it. The message says why and what to do."""


def is_out_of_memory(error: Exception) -> bool:
    """Torch has a class only for its own allocator's failure. CUDA's and cuBLAS's come as other runtime errors."""
    signs = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
