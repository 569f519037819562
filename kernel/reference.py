"""The kernel's arithmetic in plain torch: the specification that the GPU tests hold it to."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import masks
from .checks import FLOAT32_MAX, HALF_TYPES, check_k_range, check_options, check_tensors, softmax_scale
from .config import Tiles, choose_tiles, target_for
from .exact import head_of, query_chunks, token_major_like
from .quantization import V_HEADROOM, Quantized, logit_unit, quantize


@torch.no_grad()
def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    precision: str = "fast",
    target: str | None = None,
    k_range: float | Tensor | None = None,
) -> Tensor:
    """`attention` in plain torch, on any device and on float32 too, in memory linear in the length.

    The key tile is that of `target`, else of the card that holds the tensors, else of sm_90.
    """
    check_tensors(q, k, v, mask, (*HALF_TYPES, torch.float32))
    batches, heads, queries, dim = q.shape
    check_options(dim, scale, causal, precision, target)
    check_k_range(k_range, q.device)
    out = token_major_like(q, q.dtype)
    if causal:
        k, v, mask = masks.without_future_keys(k, v, mask, queries)
    kv_heads, keys = k.shape[1:3]
    if out.numel() == 0 or keys == 0:
        return out.zero_()

    tiles = choose_tiles(target or _default_target(q.device), dim, precision)
    scale = softmax_scale(scale, dim)
    unit = logit_unit(scale, tiles.qk_dim)
    k_range = torch.as_tensor(1.0 if k_range is None else k_range, dtype=torch.float32, device=q.device).reshape(())
    k_range = torch.where((k_range > 0) & k_range.isfinite(), k_range, 1.0)
    group = heads // kv_heads
    live = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=q.device)
    if mask is not None:
        mask = masks.compact(mask)
        live = live & masks.live_keys(mask, group, causal)
    largest = torch.finfo(q.dtype).max

    with torch.autocast(q.device.type, enabled=False):
        for batch in range(batches):
            for kv_head in range(kv_heads):
                first = kv_head * group
                signed_q = q[batch, first : first + group].float() * math.copysign(1, scale)
                head_k, head_v = k[batch, kv_head].float(), v[batch, kv_head].float()
                data = quantize(signed_q, head_k, head_v, head_of(live, batch, kv_head)[0], k_range, tiles)
                for member in range(group):
                    head_mask = None if mask is None else head_of(mask, batch, first + member)
                    for rows, added in query_chunks(queries, keys, head_mask, causal, data.k):
                        logits = _logits(data, member, rows, unit, added.expand(-1, keys))
                        out[batch, first + member, rows] = _attend(logits, data, tiles).clamp(-largest, largest)
    return masks.fill_uniform_rows(out, v, mask, causal)


def _default_target(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "sm_90"
    major, minor = torch.cuda.get_device_capability(device)
    return target_for(10 * major + minor) or "sm_90"


def _logits(data: Quantized, member: int, rows: slice, unit: float, added: Tensor) -> Tensor:
    """Base-2 logits, [rows, padded keys]."""
    bias = torch.where(data.k_seed == -torch.inf, data.k_seed, data.q_seed[member, rows] * data.k_seed)
    scores = data.q[member, rows] @ data.k.T + bias.round()
    step = (data.q_scale[member, rows] * unit * data.k_scale).clamp(2.0**-100, 2.0**100)
    added = torch.where(added == -torch.inf, added, (added * math.log2(math.e)).clamp(-3e38, 3e38))
    return scores * step + F.pad(added, (0, len(data.k) - added.shape[1]))


def _attend(logits: Tensor, data: Quantized, tiles: Tiles) -> Tensor:
    """Softmax and the product with V. V's scales go into the weights before these are rounded."""
    logits = logits - logits.amax(1, keepdim=True).clamp(min=-FLOAT32_MAX)
    top_scale = data.v_scale.amax()
    ratio = (data.v_scale / top_scale).clamp(min=2.0**-60)
    if tiles.fast:
        # Bytes against the row's maximum in each tile, so that a long, flat tail is not rounded away.
        by_tile = (logits + ratio.log2()).unflatten(1, (-1, tiles.block_n))
        tile_max = by_tile.amax(2, keepdim=True).clamp(min=-FLOAT32_MAX)
        steps = (by_tile - tile_max).exp2() * 255
        # Every eighth weight rounds up sooner, and stands in for the many small ones that round to zero.
        steps[..., ::8] += 7 / 16
        scaled = (steps.round() * tile_max.exp2()).flatten(1)
        weights = scaled / ratio
    else:
        weights = logits.exp2() * 2**10
        scaled = (weights * ratio).half().float()
    total = weights.sum(1, keepdim=True)
    out = (scaled @ data.v / total * top_scale * data.v_channel + data.v_mean) / V_HEADROOM
    return out.masked_fill(total == 0, 0)
