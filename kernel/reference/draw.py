"""From the key tiles' needs to their chances, and to a draw. csrc/draw.cuh does the same.

Drawing with chance p and weighting by 1 / p adds a variance of need * (1 / p - 1), in units of V's own. The fewest
tiles buy the least variance, over all heads and blocks together, where p is one gain times the root of the need, up to
1. A tile then adds p * (1 - p) / gain^2, which is at most 1 / (2 * gain)^2. So the gain is sqrt(tiles) / (SPENDING *
tolerance), and more for a block whose results are so small that its error would still be over the tolerance.

A tile's weight fades to 0 as its random number nears its chance. Otherwise a slight difference between CFG's two
prompts could draw it for one of them only, and guidance would multiply the whole tile. That adds variance, even at a
chance of 1, which a block's error has to count.

A tile's missed need adds to every block's chance of it. Rows whose need is unforeseen are wrong unless their tile
happens to be drawn, so a head with more of them than the tolerance allows goes dense.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..contract.sparsity import Sparsity
from ..contract.structs import (
    BISECTIONS,
    CHANCE_FLOOR,
    DENSE_FROM,
    FADE,
    FULL_REACH,
    GAIN_OCTAVES,
    LEAST_CHANCE,
    LEAST_GAIN,
    LEAST_TOLERANCE,
    LEVELS_PER_OCTAVE,
    LIGHTEST,
    MISSED_WEIGHT,
    SPENDING,
)
from .random_numbers import RandomNumbers
from .survey import Survey


def draw(survey: Survey, sparsity: Sparsity, random: RandomNumbers) -> Tensor:
    """log2 of each tile's weight, [blocks of queries, key tiles]; -inf for one that is not drawn."""
    reach = reaches(survey, sparsity.tolerance, sparsity.density)
    number = random.of_tiles(*reach.shape)
    log_weight = (LEVELS_PER_OCTAVE * weight_of(reach, number).log2()).round() / LEVELS_PER_OCTAVE
    return log_weight.where(number < reach, -torch.inf)


def weight_of(reach: Tensor, number: Tensor) -> Tensor:
    """Of a tile whose random number is below its reach. Its mean over all random numbers is 1."""
    return ((reach - number) / (FADE * reach)).clamp(LIGHTEST, 1) / _faded_chance(reach)


def weight_variance(reach: Tensor) -> Tensor:
    """Of `weight_of` over all random numbers, with 0 where the tile is not drawn."""
    fade = FADE * reach
    beyond = (reach - 1).clamp(min=0) / fade  # the share of the fade that no number gets to
    mean_square = reach - fade * (2 + beyond**3) / 3
    return (mean_square / _faded_chance(reach).square() - 1).where(reach < FULL_REACH, 0)


def _faded_chance(reach: Tensor) -> Tensor:
    """The mean over all random numbers of a weight that fades from 1 to 0."""
    fade = FADE * reach
    return reach - (fade + (reach - 1).clamp(min=0).square() / fade) / 2


def reaches(survey: Survey, tolerance: float, density: float | None) -> Tensor:
    """A tile's reach is its chance, which goes on past 1 until its weight no longer fades."""
    alive, needs, best = survey.needs >= 0, survey.needs.clamp(min=0), survey.needs.argmax(1, keepdim=True)
    living = alive.sum(1, keepdim=True).float()
    roots = needs.sqrt() + CHANCE_FLOOR / living
    unseen = alive & (survey.missed == 0)
    unforeseen = survey.unforeseen * unseen / unseen.sum(1, keepdim=True).clamp(min=1)

    def at(gain: Tensor) -> Tensor:
        reach = (gain * (roots + gain * MISSED_WEIGHT * survey.missed)).nan_to_num(FULL_REACH)
        # The neediest tile is always drawn, so that no row is left without weight.
        return reach.clamp(LEAST_CHANCE, FULL_REACH).where(alive, 0).scatter(1, best, FULL_REACH)

    def drawn(gain: Tensor) -> Tensor:
        return at(gain).clamp(max=1).sum(1, keepdim=True)

    def variance(gain: Tensor) -> Tensor:
        reach = at(gain)
        by_tile = needs * weight_variance(reach) + unforeseen * (1 - reach).clamp(min=0)
        return survey.worth * by_tile.where(alive, 0).sum(1, keepdim=True)

    if density is not None:
        return at(_raised(torch.full_like(living, LEAST_GAIN), lambda gain: drawn(gain) >= density * living))
    price = (living.sqrt() / SPENDING).clamp(min=1) / max(tolerance, LEAST_TOLERANCE)
    gain = _raised(price, lambda gain: variance(gain) <= tolerance**2)
    return at(gain.masked_fill((drawn(gain) > DENSE_FROM * living) | (tolerance < LEAST_TOLERANCE), torch.inf))


def _raised(start: Tensor, is_enough: Callable[[Tensor], Tensor]) -> Tensor:
    """The least gain from `start` on that is enough."""
    low, high = torch.zeros_like(start), torch.full_like(start, GAIN_OCTAVES)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = is_enough(start * middle.exp2())
        low, high = low.where(enough, middle), middle.where(enough, high)
    return start.where(is_enough(start), start * high.exp2())
