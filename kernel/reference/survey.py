"""What leaving out a key tile would cost a block of queries. csrc/pool.cuh and csrc/survey.cuh do the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract.checks import FLOAT32_MAX
from ..contract.structs import KEY_RMS, POOLS, SKETCH_DIM, TILE_NOISE, TINY, TRUSTED_SPREAD
from ..contract.tiles import Tiles
from .quantize import Quantized, channel_signs

_CHUNK_SCORES = 1 << 22


@dataclass
class Summary:
    """Of one key head. Means are taken with the mean query's weights, so a key that all queries seek is not diluted."""

    k: Tensor  # [tiles, pools, qk_dim]
    k_scale: Tensor  # [tiles]
    log_mass: Tensor  # [tiles]; -inf for a dead tile
    pool_share: Tensor  # [tiles, pools]
    sketch: Tensor  # [tiles, SKETCH_DIM], of the tile's mean value
    mean_sketch: Tensor  # [SKETCH_DIM], of V's mean
    energy: Tensor  # [tiles]: the squared size expected of a row's mean value in the tile
    noise: Tensor  # [tiles]: the part of that which differs from row to row


def summarize(data: Quantized, unit: float, entries: Tensor, tiles: Tiles) -> Summary:
    """`entries` is what the mask adds to each key's logit."""
    pools = (-1, POOLS, tiles.block_n // POOLS)
    entries = F.pad(entries - entries.amax(), (0, len(data.k) - len(entries)))
    logits = (data.k_seed * data.k_scale * (data.mean_step * unit) + entries * math.log2(math.e)).clamp(-1e30, 1e30)
    in_pool, pool_mass = _softmax2(logits.masked_fill(data.k_seed == -torch.inf, -torch.inf).view(pools))
    pool_share, log_mass = _softmax2(pool_mass)
    k_scale = data.k_scale.view(-1, tiles.block_n).amax(1)
    factor = in_pool * (data.k_scale.view(pools) / k_scale[:, None, None])
    k = (factor[..., None] * data.k.unflatten(0, pools)).sum(2).round()

    # In a unit that keeps the sketch within fp16.
    top, per_unit = data.v_scale.amax(), 1 / (8 * data.v_channel.amax())
    v = (data.v * (data.v_scale / top)[:, None] * (data.v_channel * per_unit)).unflatten(0, (-1, tiles.block_n))
    weight = (in_pool * pool_share[..., None]).flatten(1)[..., None]
    mean = (weight * v).sum(1)
    coherent = mean.square().sum(1)
    noise = TILE_NOISE * ((weight * v * v).sum((1, 2)) - coherent).clamp(min=0)
    sketches = _sketch(mean).half().float(), _sketch(data.v_mean * per_unit / top)
    return Summary(k, k_scale, log_mass, pool_share, *sketches, coherent + noise, noise)


def needs(q: Tensor, q_scale: Tensor, summary: Summary, tiles: Tiles) -> Tensor:
    """[blocks of queries, key tiles]: the relative variance that the neediest row gets from a chance of one half.

    A dead tile's is negative. `q_scale` includes the logit unit.
    """
    alive = summary.log_mass > -torch.inf
    typical_scale = (summary.k_scale.log2().where(alive, 0).sum() / alive.sum().clamp(min=1)).exp2()
    step = tiles.block_m * max(1, _CHUNK_SCORES // (tiles.block_m * summary.pool_share.numel()))
    by_block = [
        block.amax(0)
        for rows, scales in zip(q.split(step), q_scale.split(step), strict=True)
        for block in _row_needs(rows, scales, typical_scale, summary).split(tiles.block_m)
    ]
    return torch.stack(by_block).where(alive, -1)


def _row_needs(q: Tensor, q_scale: Tensor, typical_scale: Tensor, summary: Summary) -> Tensor:
    spread = q_scale * typical_scale * (q.norm(dim=1, keepdim=True) * KEY_RMS)
    temper = (TRUSTED_SPREAD / spread).clamp(TINY, 1)
    scores = (q @ summary.k.flatten(0, 1).T).unflatten(1, summary.pool_share.shape)
    offset = (summary.log_mass - summary.log_mass.amax()) * temper
    logits = scores * (q_scale * temper * summary.k_scale)[..., None] + offset[..., None]
    weight = (logits.exp2() * summary.pool_share).sum(2).clamp(max=2.0**100)
    weight = weight / weight.sum(1, keepdim=True)
    away = weight @ summary.sketch
    size = (away + summary.mean_sketch).square().sum(1) + weight.square() @ summary.noise
    need = weight.square() * (summary.energy + away.square().sum(1, keepdim=True)) / size[:, None]
    return need.nan_to_num(0).clamp(max=1e30)


def _softmax2(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Shares and log2 of the sum, along the last axis. Nothing but -inf gives zeros and -inf."""
    top = logits.amax(-1, keepdim=True).clamp(min=-FLOAT32_MAX)
    weights = (logits - top).exp2()
    total = weights.sum(-1, keepdim=True)
    return weights / total.clamp(min=1), (top + total.log2())[..., 0]


def _sketch(x: Tensor) -> Tensor:
    """Fewer channels with about the same norms and distances."""
    x = F.pad(x * channel_signs(x.shape[-1], x.device), (0, -x.shape[-1] % SKETCH_DIM))
    return x.unflatten(-1, (-1, SKETCH_DIM)).sum(-2)
