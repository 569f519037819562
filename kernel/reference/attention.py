"""The kernel's arithmetic in plain torch: the specification that the GPU tests hold it to."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import masks
from ..contract.checks import FLOAT32_MAX, check_call, check_k_range, softmax_scale
from ..contract.sparsity import TOLERANCES, Sparsity
from ..contract.structs import FULL_BYTE, QK_HEADROOM, V_HEADROOM
from ..contract.tiles import Format, choose_tiles, needs_room, target_for
from .draw import draw
from .exact import head_of, query_chunks, token_major_like
from .pool import pool
from .quantize import Quantized, logit_unit, quantize
from .random_numbers import RandomNumbers
from .survey import survey
from .weights import to_bytes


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
    return_lse: bool = False,
) -> Any:
    """`attention` in plain torch, on any device, in memory linear in the length.

    The key tile is that of `target`, else of the card that holds the tensors, else of sm_90.
    """
    out, lse, _ = _attend_heads(q, k, v, mask, scale, causal, precision, target, k_range, None)
    return (out, lse) if return_lse else out


def reference_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    tolerance: float = TOLERANCES["balanced"],
    density: float | None = None,
    seed: int = 0,
    scale: float | None = None,
    precision: str = "fast",
    target: str | None = None,
    return_density: bool = False,
    step: int = 0,
    text_last: bool = False,
) -> Any:
    """`sparse_attention` in plain torch, with the same draws but for the rare one that rounding tips."""
    Sparsity(tolerance, density, seed, step).check()
    sparsity = None if density == 1 else Sparsity(tolerance, density, int(seed), int(step))
    out, _, drawn = _attend_heads(q, k, v, mask, scale, False, precision, target, None, sparsity, text_last)
    return (out, drawn) if return_density else out


@torch.no_grad()
def _attend_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    precision: str,
    target: str | None,
    k_range: float | Tensor | None,
    sparsity: Sparsity | None,
    text_last: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each row's log-sum-exp and each head's density."""
    check_call(q, k, v, mask, scale, causal, precision, target)
    check_k_range(k_range, q.device)
    batches, heads, queries, dim = q.shape
    out = token_major_like(q, q.dtype)
    lse, density = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32), q.new_ones(batches, heads).float()
    if causal:
        k, v, mask = masks.without_future_keys(k, v, mask, queries)
    kv_heads, keys = k.shape[1:3]
    if out.numel() == 0 or keys == 0:
        return out.zero_(), lse, density

    tiles = choose_tiles(
        target or _default_target(q.device), dim, precision, needs_room(mask is not None, False, causal)
    )
    scale = softmax_scale(scale, dim)
    unit = logit_unit(scale, tiles.qk_dim)
    k_range = torch.as_tensor(1.0 if k_range is None else k_range, dtype=torch.float32, device=q.device).reshape(())
    k_range = torch.where((k_range > 0) & k_range.isfinite(), k_range, 1.0)
    group = heads // kv_heads
    mask = None if mask is None else masks.compact(mask)
    dense_mask = mask is not None and masks.is_dense(mask, group, causal)
    backwards = masks.runs_backwards(dense_mask, causal, text_last)

    def in_order(x: Tensor, axis: int) -> Tensor:
        return x.flip(axis) if backwards else x

    live = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=q.device)
    if mask is not None:
        mask = in_order(mask, 3)
        live = live & masks.live_keys(mask, group, causal)
    if not tiles.can_be_sparse(keys) or dense_mask:
        sparsity = None
    largest = torch.finfo(q.dtype).max

    def attend_head(data: Quantized, batch: int, head: int) -> None:
        member, head_mask = head % group, None if mask is None else head_of(mask, batch, head)
        if sparsity is not None:
            entries = data.k.new_zeros(1) if head_mask is None else masks.additive(head_mask[0], torch.float32)
            random = RandomNumbers(sparsity.seed, sparsity.step, head, q.device)
            pooled = pool(data, unit, entries.expand(keys), tiles)
            log_weights = draw(survey(data, member, unit, pooled, tiles, random), sparsity, random)
            density[batch, head] = log_weights.isfinite().float().mean()
        for rows, added in query_chunks(queries, keys, head_mask, causal, data.k):
            logits = _logits(data, member, rows, unit, added.expand(-1, keys))
            if sparsity is not None:
                block = torch.arange(rows.start, rows.stop, device=q.device) // tiles.block_m
                logits += log_weights[block].repeat_interleave(tiles.block_n, 1)
            result, log_total = _attend(logits, rows.start, data, tiles)
            out[batch, head, rows] = result.clamp(-largest, largest)
            lse[batch, head, rows] = log_total * math.log(2)
        # Removing K's mean took the same from every logit of a row.
        removed = q[batch, head].float() @ data.k_mean * (scale / QK_HEADROOM)
        out[batch, head], lse[batch, head] = in_order(out[batch, head], 0), in_order(lse[batch, head], 0) + removed

    with torch.autocast(q.device.type, enabled=False):
        for batch in range(batches):
            for kv_head in range(kv_heads):
                first = kv_head * group
                signed_q = in_order(q[batch, first : first + group], 1).float() * math.copysign(1, scale)
                head_k, head_v = (in_order(x[batch, kv_head], 0).float() for x in (k, v))
                data = quantize(signed_q, head_k, head_v, head_of(live, batch, kv_head)[0], k_range, tiles)
                for head in range(first, first + group):
                    attend_head(data, batch, head)
    return masks.fill_uniform_rows(out, v, mask, causal), lse, density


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


def _attend(logits: Tensor, first_row: int, data: Quantized, tiles: Format) -> tuple[Tensor, Tensor]:
    """Softmax times V, and log2 of each row's sum. V's scales go into the weights before these are rounded."""
    row_max = logits.amax(1, keepdim=True).clamp(min=-FLOAT32_MAX)
    logits = logits - row_max
    weights = logits.exp2()
    top_scale = data.v_scale.amax()
    ratio = (data.v_scale / top_scale).clamp(min=2.0**-60)
    if tiles.fast or tiles.half_sums:
        # Against the row's maximum in each tile, so that a long, flat tail is not rounded away.
        by_tile = (logits + ratio.log2()).unflatten(1, (-1, tiles.block_n))
        tile_max = by_tile.amax(2, keepdim=True).clamp(min=-FLOAT32_MAX)
        by_tile = by_tile - tile_max
        rounded = to_bytes(by_tile, first_row, tiles) / FULL_BYTE if tiles.fast else by_tile.exp2().half().float()
        scaled = (rounded * tile_max.exp2()).flatten(1)
        if tiles.fast:
            weights = weights.where(data.uneven, scaled / ratio)
    else:
        scaled = (weights * (2**10 * ratio)).half().float() / 2**10
    total = weights.sum(1, keepdim=True)
    out = (scaled @ data.v / total * top_scale * data.v_channel + data.v_mean) / V_HEADROOM
    return out.masked_fill(total == 0, 0), (row_max + total.log2())[:, 0]
