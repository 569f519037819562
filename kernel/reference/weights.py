"""How the weights of `fast` become bytes. csrc/weights.cuh does the same."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..contract.structs import (
    CRUDE_EXCESS,
    CRUDE_GAIN,
    DITHER_PER_LANE,
    DITHER_PER_TILE,
    FULL_BYTE,
    LARGEST_NUDGE,
    NUDGE_SPAN,
)
from ..contract.tiles import Format


def to_bytes(below_top: Tensor, first_row: int, tiles: Format) -> Tensor:
    """From [rows, tiles, block_n] base-2 logits, of which each tile's largest is 0.

    Rounded to nearest, the many small weights would be lost, which sharpens every row alike. So half of them are first
    nudged by up to a half, up and down in turn. Nudges differ by row and tile: any pattern over the keys that all rows
    share would itself show in the picture.
    """
    levels = below_top + math.log2(FULL_BYTE)
    row, tile, key = (torch.arange(size, device=levels.device) for size in levels.shape)
    row = (row[:, None, None] + first_row) % 16
    lane = row % 8 * 4 + torch.arange(4, device=levels.device)
    bits = lane * DITHER_PER_LANE + tile[:, None] * DITHER_PER_TILE
    nudge = (LARGEST_NUDGE - NUDGE_SPAN * (1 - bits % 2**23 / 2**23)) * (1 - 2 * (bits >> 31 & 1))
    nudge = nudge.repeat_interleave(tiles.block_n // 4, 2) * (1 - 2 * (key % 2))
    weights = levels.exp2()
    if tiles.crude:
        nudged = (_crude_exp2(levels) + (nudge / CRUDE_GAIN).half()).half().float() * CRUDE_GAIN
    else:
        nudged = weights + nudge
    return weights.where(key // 4 % 2 == row // 8, nudged).round()


def _crude_exp2(x: Tensor) -> Tensor:
    """An integer's bits, read as fp16, follow 2^x in a broken line. Two lines half an octave apart mend each other."""
    # The kernel rounds its offset down, by half a step on average.
    bits = (512 * (x + (30 - CRUDE_EXCESS)) - 0.5).nan_to_num(0).round().clamp(min=0).short()
    return bits.view(torch.float16).float() * (bits + 512).view(torch.float16).float()
