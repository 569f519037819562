"""The established call forms, over the same kernels."""

from __future__ import annotations

from numbers import Integral

import torch
from torch import Tensor

from ..contract.errors import AttentionError
from .dense import attention


def int8_attention_forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attention` with its defaults, on [batch, heads, tokens, dim]."""
    return attention(q, k, v)


def int8_attention(
    Q: Tensor, K: Tensor, V: Tensor, timestep_scales: Tensor | None = None, timestep: int = 0, causal: bool = False
) -> Tensor:
    """`attention` with `k_range=timestep_scales[timestep]`, on [batch, heads, tokens, dim].

    `timestep_scales` is a float32 vector, on the CPU or on Q's device. None or an empty tensor means no scales.
    """
    return attention(Q, K, V, causal=causal, k_range=_scale_at(timestep_scales, timestep, Q))


def _scale_at(scales: Tensor | None, timestep: int, q: Tensor) -> float | Tensor | None:
    if scales is None or (isinstance(scales, Tensor) and scales.numel() == 0):
        return None
    if not isinstance(scales, Tensor) or scales.dim() != 1 or scales.dtype != torch.float32:
        found = (
            f"{scales.dtype} of shape {tuple(scales.shape)}" if isinstance(scales, Tensor) else type(scales).__name__
        )
        raise AttentionError(f"timestep_scales is a {found}; it must be a float32 vector", "timestep_scales")
    if isinstance(timestep, bool) or not isinstance(timestep, (int, Integral)) or not 0 <= timestep < len(scales):
        raise AttentionError(f"timestep is {timestep!r}; it must be an integer from 0 to {len(scales) - 1}", "timestep")
    if scales.device.type != "cpu":
        return scales[timestep]
    # Reading a CPU value costs nothing in eager mode, but would break a compiled graph.
    return scales[timestep].to(q.device) if torch.compiler.is_compiling() else scales[timestep].item()
