"""Layers for `kernels.kernelize`, which puts their `forward` on a model's own modules."""

from __future__ import annotations

from torch import Tensor, nn

from .calls.dense import attention


class Int8Attention(nn.Module):
    """For a module whose `forward` takes these six arguments as scaled_dot_product_attention does."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        return attention(query, key, value, attn_mask, scale=scale, causal=is_causal)
