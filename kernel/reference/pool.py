"""What the survey needs of each key tile. csrc/pool.cuh does the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract.structs import LOUDEST, SKETCH_DIM, TILE_NOISE, TINY
from ..contract.tiles import Tiles
from .quantize import Quantized, channel_signs


@dataclass
class Pooled:
    """Of one key head. Means take the mean query's weights, so that a key which all queries seek is not diluted."""

    mean_logit: Tensor  # [keys]: the mean query's, in base 2 and with the mask; -inf for a dead key
    alive: Tensor  # [tiles]
    loudness: Tensor  # [tiles]: how far a tile's values stand out from the typical tile's, squared
    sketch: Tensor  # [tiles, SKETCH_DIM], of the tile's mean value
    mean_sketch: Tensor  # [SKETCH_DIM], of V's mean
    energy: Tensor  # [tiles]: the squared size expected of a row's mean value in the tile
    noise: Tensor  # [tiles]: the part of that which differs from row to row


def pool(data: Quantized, unit: float, entries: Tensor, tiles: Tiles) -> Pooled:
    """`entries` is what the mask adds to each key's logit."""
    by_tile, dead = (-1, tiles.block_n), data.k_seed == -torch.inf
    entries = F.pad(entries - entries.amax(), (0, len(data.k) - len(entries)))
    logit = (data.k_seed * data.k_scale * (data.mean_step * unit) + entries * math.log2(math.e)).clamp(-1e30, 1e30)
    logit = logit.masked_fill(dead, -torch.inf)
    alive = ~dead.view(by_tile).all(1)
    log_range = data.v_range.clamp(min=TINY).log2()
    loudness = (2 * (log_range - log_range[alive].mean()).clamp(0, LOUDEST).nan_to_num(0)).exp2()

    # In a unit that keeps the sketch within fp16.
    top, per_unit = data.v_scale.amax(), 1 / (8 * data.v_channel.amax())
    v = (data.v * (data.v_scale / top)[:, None] * (data.v_channel * per_unit)).unflatten(0, by_tile)
    weight = (logit.view(by_tile) * math.log(2)).softmax(1).where(alive[:, None], 0)[..., None]
    mean = (weight * v).sum(1)
    coherent = mean.square().sum(1)
    noise = TILE_NOISE * ((weight * v * v).sum((1, 2)) - coherent).clamp(min=0)
    sketches = _sketch(mean).half().float(), _sketch(data.v_mean * per_unit / top)
    return Pooled(logit, alive, loudness, *sketches, coherent + noise, noise)


def _sketch(x: Tensor) -> Tensor:
    """Fewer channels with about the same norms and distances."""
    x = F.pad(x * channel_signs(x.shape[-1], x.device), (0, -x.shape[-1] % SKETCH_DIM))
    return x.unflatten(-1, (-1, SKETCH_DIM)).sum(-2)
