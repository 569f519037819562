"""How the weights of `fast` become bytes. csrc/weights.cuh does the same."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .config import Format
from .shared import CRUDE_EXCESS, FULL_BYTE


def to_bytes(below_top: Tensor, tiles: Format) -> Tensor:
    """From [..., block_n] base-2 logits, of which the largest is 0."""
    levels = below_top + math.log2(FULL_BYTE)
    weights = levels.exp2()
    if tiles.crude:
        crude = (..., slice(4, None))
        weights.unflatten(-1, (-1, 8))[crude] = _crude_exp2(levels.unflatten(-1, (-1, 8))[crude])
    return (weights + (1 - _thresholds(tiles.block_n, weights.device))).floor()


def _thresholds(keys: int, device: torch.device) -> Tensor:
    """The fraction from which each key's weight rounds up.

    At one half throughout, the many small weights would be lost, which sharpens every row alike. So a quarter of the
    keys round up early, in even steps, and enough others never do to make up for it.
    """
    quarter = keys // 4
    key = torch.arange(keys, device=device) % quarter
    place, rank = key % 8, key // 8 * 2 + key % 2
    early = torch.where(rank > 0, rank + 0.5, 0.25) / quarter
    return torch.where(place < 2, early, torch.where((place < 4) & (rank < 3 * quarter // 16), 1.0, 0.5))


def _crude_exp2(x: Tensor) -> Tensor:
    """An integer's bits, read as fp16, follow 2^x in a broken line. Two lines half an octave apart mend each other."""
    # The kernel rounds its offset down, by half a step on average.
    bits = (512 * (x + (30 - CRUDE_EXCESS)) - 0.5).nan_to_num(0).round().clamp(min=0).short()
    return bits.view(torch.float16).float() * (bits + 512).view(torch.float16).float()
