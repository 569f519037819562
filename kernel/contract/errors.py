"""The errors that the kernel raises."""

from __future__ import annotations


class AttentionError(ValueError):
    """Bad or unsupported input, raised before anything is launched. `argument` names the argument at fault."""

    def __init__(self, message: str, argument: str = "q") -> None:
        super().__init__(message)
        self.argument = argument


class KernelUnavailable(AttentionError):
    """This machine cannot run the kernel, or this variant of it. The message says why and what to do."""
