"""How one key head, with the query heads that share it, becomes integers. csrc/quantize.cu does the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract.structs import (
    HALF_SUM_RANGE,
    LOUD_VALUE,
    MEAN_STEPS,
    MOST_SHARE_STEPS,
    QK_HEADROOM,
    QUIET_VALUE,
    SAMPLES,
    SCORE_LIMIT,
    SHARE_STEPS_PER_OCTAVE,
    SPAN_BITS,
    TINY,
    V_HEADROOM,
)
from ..contract.tiles import Format, round_up


@dataclass
class Quantized:
    """Keys are padded to whole tiles. Up to a constant per row, and to `logit_unit`,

    logit[i, j] = (q[i] · k[j] + round(q_seed[i] * k_seed[j])) * q_scale[i] * k_scale[j]
    value[j, c] = v[j, c] * v_scale[j] * v_channel[c] + v_mean[c]
    """

    q: Tensor  # [group, queries, qk_dim]
    q_scale: Tensor  # [group, queries, 1]
    q_seed: Tensor  # [group, queries, 1]
    k: Tensor  # [keys, qk_dim]
    k_scale: Tensor  # [keys]
    k_seed: Tensor  # [keys]; -inf for a dead key
    v: Tensor  # [keys, dim]
    v_scale: Tensor  # [keys]
    v_range: Tensor  # [tiles]: the largest magnitude of v * v_scale, before rounding
    v_channel: Tensor  # [dim]
    v_mean: Tensor  # [dim]
    uneven: Tensor  # [keys]; true in the tiles whose keys each have their own v_scale
    mean_step: Tensor  # q_seed * q_scale, which is the same for every query
    k_mean: Tensor  # [dim]


def logit_unit(scale: float, qk_dim: int) -> float:
    """What turns a scaled score into a base-2 logit: it undoes the headroom and the rotation's gain."""
    return abs(scale) * math.log2(math.e) / (_rotation_gain(qk_dim) * QK_HEADROOM**2)


def quantize(q: Tensor, k: Tensor, v: Tensor, live: Tensor, k_range: Tensor, tiles: Format) -> Quantized:
    """q is [group, queries, dim], k and v are [keys, dim], all float32. Keys that are not `live` have no effect."""
    q, k, v = q * QK_HEADROOM, k * QK_HEADROOM, v * V_HEADROOM
    q_mean, q_spread, _ = _statistics(q, torch.ones_like(q[0, :, 0], dtype=torch.bool))
    k_mean, k_spread, _ = _statistics(k[None], live)
    v_mean, v_spread, v_rough = _statistics(v[None], live)
    # A large mean takes up part of Q's range too.
    q_spread = torch.maximum(q_spread, q_mean.abs() / 16)
    # A mean of V that may be sampling noise is left in: it would give all zeros one rounding error, which never
    # averages out. In sparse data the outliers are the data, so they keep a say in the spread.
    v_mean = torch.where(v_mean.abs() < v_rough / 2, 0, v_mean)
    v_spread = torch.maximum(v_spread, v_rough / 2)

    # Scaling a channel up in Q and down in K changes no score, and evens out the two rounding errors.
    balance = (_relative(k_spread, 1 / 16) / _relative(q_spread, 1 / 16)).sqrt().clamp(1 / 16, 16)
    balance = balance * channel_signs(tiles.head_dim, q.device)

    def centered(x: Tensor, mean: Tensor) -> Tensor:
        return F.pad(torch.where(live[:, None], x - mean, 0), (0, 0, 0, -len(x) % tiles.block_n))

    # K's mean shifts all logits of a row alike. Q's mean adds one bias per key, which stays unquantized.
    k = centered(k, k_mean) / balance
    mean_norm = _norm(q_mean * balance)
    k_bias = (k * (q_mean * balance / mean_norm)).sum(1)
    mean_step = (mean_norm / MEAN_STEPS).clamp(min=TINY)
    q, q_scale, q_seed = _quantize_queries(_rotate((q - q_mean) * balance), mean_step)
    finite = k.isfinite().all() & (v.isfinite() | ~live[:, None]).all()
    k, k_scale, k_seed = _quantize_keys(_rotate(k), k_bias, k_range, tiles)
    alive = F.pad(live, (0, len(k) - len(live)))
    k_seed = k_seed.masked_fill(~alive, -torch.inf)

    v_channel = _relative(v_spread, 1 / 2)
    v = centered(v, v_mean) / v_channel
    v_range = v.unflatten(0, (-1, tiles.block_n)).abs().amax((1, 2))
    v, v_scale, uneven = _quantize_values(v, alive, v_spread.amax(), tiles)
    v_scale = torch.where(finite, v_scale, torch.nan)  # a bad key or value shows in its whole head
    return Quantized(
        q, q_scale, q_seed, k, k_scale, k_seed, v, v_scale, v_range, v_channel, v_mean, uneven, mean_step, k_mean
    )


def _statistics(x: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per channel of [heads, tokens, dim]: a live sample's mean and deviation without outliers, and deviation with."""
    token = torch.arange(len(live), device=x.device)
    first = torch.where(live, token, len(live) - 1).amin()
    span = (torch.where(live, token, 0).amax() - first + 1).clamp(min=1)
    cut = ((span >> torch.arange(31, device=x.device) > 0).sum() - SPAN_BITS).clamp(min=0)
    # One token from each of equal stretches, at a place that no image width repeats.
    stretch = torch.arange(SAMPLES, device=x.device)
    picked = first + (stretch * 256 + (stretch * 157 + 128) % 256) * (span >> cut << cut) // (256 * SAMPLES)
    sample = x[stretch % len(x), picked]
    usable = live[picked, None] & sample.isfinite()
    sample = torch.where(usable, sample, 0)

    def moments(weight: Tensor) -> tuple[Tensor, Tensor]:
        total = weight.sum(0).clamp(min=1)
        mean = (sample * weight).sum(0) / total
        return mean, ((sample - mean).abs() * weight).sum(0) / total

    mean, spread = moments(usable.float())
    return *moments(usable * (2 - (sample - mean).abs() / (4 * spread).clamp(min=TINY)).clamp(0, 1)), spread


def _relative(spread: Tensor, floor: float) -> Tensor:
    """Each channel's spread over the geometric mean of all. One that the sample saw as constant counts as average."""
    level = (spread.clamp(min=TINY) / spread.amax().clamp(min=TINY)).log2()
    known = level > -14
    average = torch.where(known, level, 0).sum() / known.sum()
    return torch.where(known, level - average, 0).exp2().clamp(min=floor)


def _norm(x: Tensor) -> Tensor:
    largest = x.abs().amax().clamp(min=TINY)
    return largest * (x / largest).norm().clamp(min=1)


def channel_signs(dim: int, device: torch.device) -> Tensor:
    """Fixed, irregular signs: without them a rotation or a sketch would gather a constant vector into one channel."""
    channel = torch.arange(dim, device=device)
    return 1.0 - 2.0 * (channel * channel * channel % 257 % 2).float()


def _is_power_of_two(n: int) -> bool:
    return n & (n - 1) == 0


def _hadamard(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] == 1:
        return x
    low, high = (_hadamard(half, axis) for half in x.chunk(2, axis))
    return torch.cat((low + high, low - high), axis)


def _rotate(x: Tensor) -> Tensor:
    """Spread every channel over all, in an order that needs few exchanges between the four threads of a row."""
    dim = round_up(x.shape[-1], 32)
    x = _hadamard(F.pad(x, (0, dim - x.shape[-1])).unflatten(-1, (-1, 4, 8)), -1).unflatten(-1, (2, 4))
    exchanged = [x[..., i][..., [thread ^ i for thread in range(4)], :] for i in range(4)]
    x = _hadamard(torch.stack(exchanged, -1), -1).flatten(-3)
    # Across the runs of 32 channels, a reflection serves where no Hadamard matrix has their count.
    return (_hadamard(x, -2) if _is_power_of_two(dim) else x - 2 * x.mean(-2, keepdim=True)).flatten(-2)


def _rotation_gain(qk_dim: int) -> int:
    """The factor by which `_rotate` grows a dot product."""
    return qk_dim if _is_power_of_two(qk_dim) else 32


def _largest_of_each(values: Tensor, run: int) -> Tensor:
    return values.view(-1, run).amax(1).repeat_interleave(run)


def _quantize_queries(q: Tensor, finest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One scale per row, coarse enough that product and bias stay under SCORE_LIMIT."""
    scale = torch.maximum(q.abs().amax(-1, keepdim=True) / 127, (q.abs() * (127 / SCORE_LIMIT)).sum(-1, keepdim=True))
    scale = torch.maximum(scale, finest)
    return (q / scale).round(), scale, finest / scale


def _quantize_keys(k: Tensor, bias: Tensor, k_range: Tensor, tiles: Format) -> tuple[Tensor, Tensor, Tensor]:
    """One scale per quarter of a tile: those are the keys whose scores one thread holds."""
    seed_gain = _rotation_gain(tiles.qk_dim) * MEAN_STEPS
    needed = torch.maximum(k.abs().amax(1) / 127 * k_range, bias.abs() * (seed_gain / SCORE_LIMIT))
    scale = _largest_of_each(needed, tiles.block_n // 4).clamp(TINY, 1 / TINY)
    return (k / scale[:, None]).round().clamp(-127, 127), scale, bias / scale * seed_gain


def _quantize_values(v: Tensor, alive: Tensor, widest_spread: Tensor, tiles: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Values, their scales, and which keys lie in uneven tiles."""
    largest = v.abs().amax(1)
    of_tile = _largest_of_each(largest, tiles.block_n)
    if not tiles.fast:
        # Sums in float32 run over all tiles, so there they share a scale, but those that would overflow.
        scale = of_tile / HALF_SUM_RANGE if tiles.half_sums else torch.maximum(of_tile / 2**15, widest_spread / 2**6)
        scale = scale.clamp(min=TINY)
        return (v / scale[:, None]).half().float(), scale, torch.zeros_like(alive)
    # Scales multiply the weights before these are rounded, so those of a tile's quarters must stay close.
    by_quarter = torch.maximum(_largest_of_each(largest, tiles.block_n // 4), of_tile / 8)
    # A loud value would cost its neighbours their precision, and a quiet one may be a sink's, which every row takes.
    by_tile, living = largest.view(-1, tiles.block_n), alive.view(-1, tiles.block_n)
    mean = (by_tile / living.sum(1, keepdim=True)).sum(1, keepdim=True)
    stands_out = (by_tile > LOUD_VALUE * mean) | (living & (by_tile < QUIET_VALUE * mean))
    uneven = stands_out.any(1).repeat_interleave(tiles.block_n)
    steps = ((of_tile / largest).log2() * SHARE_STEPS_PER_OCTAVE).floor().clamp(0, MOST_SHARE_STEPS)
    by_key = (of_tile / 127).clamp(min=TINY) * (-steps / SHARE_STEPS_PER_OCTAVE).exp2()
    scale = torch.where(uneven, by_key.clamp(min=TINY / 4), (by_quarter / 127).clamp(min=TINY))
    return (v / scale[:, None]).round(), scale, uneven
