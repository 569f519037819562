"""The random numbers of a sparse call. csrc/random_numbers.cuh makes the same.

None depends on the data, so like inputs, such as CFG's two prompts, get like draws. Each moves on by the golden ratio
from one step to the next, so that the errors of successive steps cancel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..contract.structs import BLOCK_STEP, GOLDEN_STEP, STRETCH

_WORD = 2**32 - 1


class RandomNumbers:
    """Those of one head."""

    def __init__(self, seed: int, step: int, head: int, device: torch.device) -> None:
        self._key = _mix(_mix(_mix(torch.full((), seed & _WORD, device=device)) + (seed >> 32)) + head)
        self._turn, self._device = step * GOLDEN_STEP & _WORD, device

    def of_tiles(self, blocks: int, tiles: int) -> Tensor:
        """Uniform in [0, 1), and spread evenly over every run of tiles and of blocks, so that their errors cancel."""
        key = _mix(self._key)
        tile = torch.arange(tiles, device=self._device)
        x = (sum((tile >> bit & 1) << 31 - bit for bit in range(16)) + key) & _WORD
        for turn in range(1, 5):
            # An even factor lets a bit depend only on those below it. In two parts, the product fits 63 bits.
            factor = _mix(key + turn) & ~1
            x = x ^ (x * (factor & 0xFFFF) + ((x * (factor >> 16) & 0xFFFF) << 16)) & _WORD
        block = torch.arange(blocks, device=self._device)[:, None]
        x = x + block * (BLOCK_STEP + (_mix(key) >> 4)) + self._turn & _WORD
        # Folded, so that a number which wraps around makes no jump.
        return (x.minimum(_WORD - x) >> 7).float() / 2**24

    def rows_of_stretches(self, stretches: int) -> Tensor:
        x = _mix(~self._key + torch.arange(stretches, device=self._device)) + self._turn & _WORD
        return x * STRETCH >> 32


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & _WORD
    return x ^ x >> 16
