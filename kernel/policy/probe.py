"""Measures an attention result against unquantized attention, on a sample of its query rows."""

from __future__ import annotations

import itertools
import random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..calls.sdpa import torch_attention
from ..contract import masks
from ..reference.exact import exact_attention
from .call import Call

ROWS = 64
GROUPS = 4  # of rows: the first, two halves of the middle, and the last
# Only the first spreads a few rows over the whole card, by splitting the keys.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
TINY = 1e-36


class Reading(NamedTuple):
    worst: float  # relative L2 error of the worst head, or of the worst group of rows
    typical: float  # the same, as the root mean square over heads
    gain: float  # how much the error scales the result's distance from V's mean: root mean square over heads
    density: float | None = None  # the share of tiles that a sparse call computed


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, which any wait for the device would break."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def sample_rows(queries: int, count: int, seed: int) -> list[int]:
    """Up to `count` rising rows, one at a random place in each stretch, so that no frame size keeps step with them.

    Half of the stretches shrink towards the two ends, where models keep their few text and audio rows.
    """
    if queries <= count:
        return list(range(queries))
    at_end = count // GROUPS
    reach, between = max(at_end, queries // 16), count - 2 * at_end
    first = [i + round((reach - at_end + 1) ** (i / at_end)) - 1 for i in range(at_end)]
    middle = [reach + (queries - 2 * reach) * i // between for i in range(between + 1)]
    edges, draw = [*first, *middle, *(queries - edge for edge in reversed(first))], random.Random(seed).random
    return [start + int(draw() * (stop - start)) for start, stop in itertools.pairwise(edges)]


def with_rows(call: Call, rows: Tensor) -> Call:
    """The same call for some of its queries."""
    mask = None if call.mask is None else masks.compact(call.mask)
    if mask is not None and mask.shape[2] > 1:
        mask = mask.index_select(2, rows)
    if call.causal:
        past = (torch.arange(call.k.shape[2], device=rows.device) <= rows[:, None])[None, None]
        mask = past if mask is None else mask.where(past, False if mask.dtype == torch.bool else -torch.inf)
    return Call(call.q.index_select(2, rows), call.k, call.v, mask, call.scale)


def unquantized(sample: Call) -> Tensor:
    """Attention for a call from `with_rows`, in its own type: fp32 copies of K and V would cost more than the call."""
    q, k, v, mask, scale = sample[:5]
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return exact_attention(q, k, v, mask, scale=scale)
    # The heads that share a key head become its further rows, so K and V are not repeated.
    batch, heads, rows, dim = q.shape
    key_heads = k.shape[1]
    if mask is not None and heads != key_heads and mask.shape[1:3] != (1, 1):
        mask = mask.expand(-1, heads, rows, -1).reshape(len(mask), key_heads, -1, mask.shape[3])
    if mask is not None:
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    with sdpa_kernel(BACKENDS, set_priority=True):
        result = torch_attention(q.reshape(batch, key_heads, -1, dim), k, v, mask, scale=scale)
    return result.reshape(q.shape).float()


def mean_value(call: Call) -> Tensor:
    """V's mean for each query head, as float32 [batch, heads, 1, dim]."""
    mean, group = call.v.mean(2, keepdim=True, dtype=torch.float32), call.q.shape[1] // call.v.shape[1]
    return mean if group == 1 else mean[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def compare(result: Tensor, exact: Tensor, v_mean: Tensor, groups: int = 1) -> Tensor:
    """A Reading's worst, typical and gain, on the device, for rows of shape [batch, heads, rows, dim]."""
    miss, away = result - exact, exact - v_mean
    products = torch.stack((miss, miss, exact, away)) * torch.stack((miss, away, exact, away))
    sums = products.unflatten(3, (groups, -1)).sum((4, 5))  # [product, batch, head, group]
    by_head, by_group = sums.sum(3), sums.sum(2)
    # Rows that all equal V's mean have no distance from it to scale.
    squared_errors, gains = by_head[:2] / by_head[2:].clamp_min(TINY).maximum(1e-6 * by_head[2])
    worst = torch.cat((squared_errors, by_group[0] / by_group[2].clamp_min(TINY)), 1).amax()
    return torch.stack((worst, squared_errors.mean(), gains.square().mean())).sqrt()


class Probe:
    """The right answer for some rows of one call."""

    def __init__(self, call: Call, seed: int) -> None:
        rows = sample_rows(call.q.shape[2], ROWS, seed)
        self._groups = GROUPS if len(rows) == ROWS else 1
        self._rows = torch.tensor(rows, device="cpu").to(call.q.device, non_blocking=True)
        self._exact = unquantized(with_rows(call, self._rows))
        self._v_mean = mean_value(call)

    def read(self, result: Tensor, density: Tensor | None = None) -> Reading:
        """Waits for the device. The figures are NaN unless every row of the result is finite, sampled or not."""
        figures = compare(result.index_select(2, self._rows), self._exact, self._v_mean, self._groups)
        figures = figures.add(result.sum(dtype=torch.float32) * 0)
        return Reading(*(figures if density is None else torch.cat((figures, density.mean()[None]))).tolist())
