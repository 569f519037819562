"""From the key tiles' needs to their chances, and to a draw. csrc/draw.cuh does the same.

Drawing with chance p and weighting by 1 / p adds a relative variance of need * (1 / p - 1). The fewest tiles buy the
least variance, over all heads and blocks together, where p is one gain times the root of the need, up to 1. A tile then
adds p * (1 - p) / gain^2. So the gain is sqrt(tiles) / (EVEN_SPENDING * tolerance), and more for a block of queries
whose variance would still be too large. One tile errs by at most 1 / gain, which is kept within the tolerance too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..contract.sparsity import Sparsity
from ..contract.structs import (
    BISECTIONS,
    CHANCE_FLOOR,
    DENSE_FROM,
    EVEN_SPENDING,
    GOLDEN_STEP,
    LEAST_LOG_GAIN,
    LEVELS_PER_OCTAVE,
    MOST_LEVELS,
    MOST_LOG_GAIN,
    TINY,
    WORST_ROW_SLACK,
)

_WORD = 2**32 - 1


def draw(needs: Tensor, head: int, sparsity: Sparsity) -> Tensor:
    """log2 of each tile's weight, [blocks of queries, key tiles]; -inf for one that is not drawn."""
    chance = chances(needs, sparsity.tolerance, sparsity.density)
    # The chance is rounded before the draw, so the weight is exactly its inverse.
    log_weight = (-LEVELS_PER_OCTAVE * chance.log2()).round().clamp(0, MOST_LEVELS) / LEVELS_PER_OCTAVE
    blocks, tiles = needs.shape
    numbers = random_numbers(sparsity.seed, head, blocks, tiles, needs.device, sparsity.step)
    drawn = (chance > 0) & (numbers < (-log_weight).exp2())
    return log_weight.where(drawn, -torch.inf)


def chances(needs: Tensor, tolerance: float, density: float | None) -> Tensor:
    alive, roots = needs >= 0, needs.clamp(min=0).sqrt()
    living, known = alive.sum(1, keepdim=True), needs.amax(1, keepdim=True) >= TINY
    roots = roots + torch.where(known, CHANCE_FLOOR * roots.sum(1, keepdim=True) / living, 1)

    def at(gain: Tensor) -> Tensor:
        # The neediest tile is always drawn, so that no row is left without weight.
        return (gain * roots).clamp(max=1).where(alive, 0).scatter(1, needs.argmax(1, keepdim=True), 1)

    if density is None:
        gain = (living.sqrt() / EVEN_SPENDING).clamp(min=1) / tolerance
        variance = (needs * (1 / at(gain).clamp(min=TINY) - 1)).where(alive, 0).sum(1, keepdim=True)
        gain = gain * (variance / (WORST_ROW_SLACK * tolerance**2)).nan_to_num(1).clamp(min=1)
        return at(gain.where(known & (at(gain).sum(1, keepdim=True) <= DENSE_FROM * living), torch.inf))
    unit = 1 / roots.amax(1, keepdim=True)
    low, high = (torch.full_like(unit, end) for end in (LEAST_LOG_GAIN, MOST_LOG_GAIN))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = at(unit * middle.exp2()).sum(1, keepdim=True) >= density * living
        low, high = low.where(enough, middle), middle.where(enough, high)
    return at(unit * high.exp2())


def random_numbers(seed: int, head: int, blocks: int, tiles: int, device: torch.device, step: int = 0) -> Tensor:
    """Uniform in [0, 1), and spread evenly over every run of tiles, so that their errors cancel.

    A tile's number does not depend on any chance, so like inputs, such as CFG's two prompts, get like draws.
    """
    key = _mix(_mix(_mix(torch.full((), seed & _WORD, device=device)) + (seed >> 32)) + head)
    key = _mix(key + torch.arange(blocks, device=device)[:, None])
    tile = torch.arange(tiles, device=device)
    x = (sum((tile >> bit & 1) << 31 - bit for bit in range(16)) + key) & _WORD
    for turn in range(1, 5):
        # An even factor lets a bit depend only on those below it. In two parts, the product fits 63 bits.
        factor = _mix(key + turn) & ~1
        x = x ^ (x * (factor & 0xFFFF) + ((x * (factor >> 16) & 0xFFFF) << 16)) & _WORD
    return ((x + (step * GOLDEN_STEP & _WORD) & _WORD) >> 8) / 2**24


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & _WORD
    return x ^ x >> 16
