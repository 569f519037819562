"""What leaving out a key tile would cost a block of queries. csrc/sample.cuh and csrc/needs.cuh do the same.

One query of every stretch meets all keys, and the largest of a few neighbouring logits stands for them all. A tile's
need is the mean square of these rows' weights in it, times its loudness. What only one sample saw, the samples of other
blocks may have missed, so that counts for every block, in this tile and the two beside it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract.structs import (
    ALONE,
    LARGEST_MASS,
    LEAST_TOTAL,
    MASS_SHIFT,
    MISSED_STEPS,
    NEXT_BLOCK,
    NEXT_TILE,
    OUTLIER,
    POOLED_KEYS,
    STRETCH,
    TINY,
)
from ..contract.tiles import Tiles, round_up
from .pool import Pooled
from .quantize import Quantized
from .random_numbers import RandomNumbers

_CHUNK_SCORES = 1 << 22


@dataclass
class Survey:
    needs: Tensor  # [blocks, tiles]; negative for a dead tile
    missed: Tensor  # [tiles]: the need that any block may have without its samples showing it
    unforeseen: Tensor  # the need in the tiles that have none missed: as much as only one sample of the head saw
    worth: Tensor  # [blocks, 1]: the relative variance that one unit of need adds at a chance of one half


def survey(data: Quantized, member: int, unit: float, pooled: Pooled, tiles: Tiles, random: RandomNumbers) -> Survey:
    q, q_scale = data.q[member], data.q_scale[member] * unit
    rows = _pick(q, q_scale, tiles, random)
    chunks = rows.split(max(1, _CHUNK_SCORES // len(data.k)))
    shares = torch.cat([_shares(q[some], q_scale[some], data, pooled) for some in chunks])
    shares = shares.unflatten(0, (-1, tiles.block_m // STRETCH))  # [blocks, samples, tiles]

    each = shares.square() * pooled.loudness / shares.shape[1]
    seen, largest = each.sum(1), each.amax(1)
    # A neighbouring block looks as much further on as it stands.
    shift = (tiles.block_m + tiles.block_n // 2) // tiles.block_n
    around = F.pad(seen, (shift + 1, shift + 1, 1, 1))
    shared = around[1:-1, shift:-shift] + NEXT_BLOCK * (around[2:, 2 * shift :] + around[:-2, : -2 * shift])
    own = shared[:, 1:-1]
    needs = own + NEXT_TILE * (shared[:, :-2] + shared[:, 2:])
    alone = ((largest - ALONE * (own - largest)).clamp(0, 1) * MISSED_STEPS).floor() / (MISSED_STEPS * len(seen))
    missed = F.pad(alone.sum(0), (1, 1)).unfold(0, 3, 1).sum(1)
    # Loudness is no surprise, so one sample counts for at most a whole row's weight.
    unforeseen = (2 * alone.amax(0).clamp(max=1 / len(rows)) - missed).clamp(min=0).sum()
    return Survey(needs.where(pooled.alive, -1), missed, unforeseen, _worth(shares, pooled))


def _pick(q: Tensor, q_scale: Tensor, tiles: Tiles, random: RandomNumbers) -> Tensor:
    """Of each stretch the row that stands out, or else one at random. Rows past the end repeat the last one."""
    rows = torch.arange(round_up(len(q), tiles.block_m), device=q.device).clamp(max=len(q) - 1).view(-1, STRETCH)
    stretches = q[rows] * (q_scale[rows] / q_scale[rows].amax(1, keepdim=True))
    distance = (stretches - stretches.mean(1, keepdim=True)).square().sum(2)
    stands_out = distance.amax(1) > OUTLIER * distance.mean(1)
    return rows.gather(1, distance.argmax(1).where(stands_out, random.rows_of_stretches(len(rows)))[:, None])[:, 0]


def _shares(q: Tensor, q_scale: Tensor, data: Quantized, pooled: Pooled) -> Tensor:
    """Each row's weight in each tile. Where its total is out of range, every tile counts as all of it."""
    logits = (q @ data.k.T) * (q_scale * data.k_scale) + (pooled.mean_logit - MASS_SHIFT)
    weights = logits.unflatten(1, (-1, POOLED_KEYS)).amax(2).exp2()
    masses = F.threshold(weights, TINY, 0).unflatten(1, (len(pooled.alive), -1)).sum(2)
    masses = (masses.view(torch.int32) & -(2**16)).view(torch.float32).nan_to_num(torch.inf, torch.inf)  # as bf16
    total = masses.clamp(max=LARGEST_MASS).sum(1, keepdim=True)
    return (masses / total).clamp(max=1).where(total >= LEAST_TOTAL, 1)


def _worth(shares: Tensor, pooled: Pooled) -> Tensor:
    """How far a tile's value lies from a block's result, squared, over the squared size of that result."""
    away = shares.mean(1) @ pooled.sketch
    distance = (pooled.energy / pooled.loudness).sum() / pooled.alive.sum() + away.square().sum(1)
    size = (away + pooled.mean_sketch).square().sum(1) + shares.square().mean(1) @ pooled.noise
    return (distance / size.clamp(min=TINY))[:, None]
