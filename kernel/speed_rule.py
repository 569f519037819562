"""Which calls the kernel runs faster than stock attention."""

from __future__ import annotations

import torch

from .cards import card_of


def is_faster(
    device: torch.device | str,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    precision: str,
    dense_mask: bool = False,
) -> bool:
    """Whether the whole call, quantization included, should beat SDPA on `device`."""
    card_of(device)
    return min(queries, keys) >= 2048
