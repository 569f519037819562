"""Unquantized attention, to measure errors against, and the chunking that keeps its memory linear."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..contract import masks
from ..contract.checks import INPUT_TYPES, check_tensors, softmax_scale

_CHUNK_SCORES = 1 << 23


def token_major_like(q: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialized [batch, heads, tokens, dim] view of [batch, tokens, heads, dim] memory."""
    batch, heads, tokens, dim = q.shape
    return q.new_empty((batch, tokens, heads, dim), dtype=dtype).transpose(1, 2)


def head_of(tensor: Tensor, batch: int, head: int) -> Tensor:
    """`tensor[batch, head]` where either axis may be broadcast."""
    return tensor[batch % tensor.shape[0], head % tensor.shape[1]]


def query_chunks(
    queries: int, keys: int, mask: Tensor | None, causal: bool, like: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of one head's queries, each with what its [queries or 1, keys or 1] mask adds to the logits."""
    step = max(1, _CHUNK_SCORES // keys)
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        added = like.new_zeros(1, 1)
        if mask is not None:
            added = masks.additive(mask[rows] if mask.shape[0] > 1 else mask, like.dtype)
        if causal:
            row = torch.arange(rows.start, rows.stop, device=like.device)
            added = torch.where(torch.arange(keys, device=like.device) > row[:, None], -torch.inf, added)
        yield rows, added


def exact_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float | None = None, causal: bool = False
) -> Tensor:
    """Attention without quantization, on any device, computed and returned in float32 (float64 for float64 inputs).

    Shapes, masks and `causal` are those of `attention`. A fully masked row gives zeros.
    """
    check_tensors(q, k, v, mask, (*INPUT_TYPES, torch.float64))
    dtype = torch.promote_types(q.dtype, torch.float32)
    out = token_major_like(q, dtype)
    if out.numel() == 0 or k.shape[2] == 0:
        return out.zero_()
    batches, heads, queries, dim = q.shape
    mask = None if mask is None else masks.compact(mask)
    with torch.autocast(q.device.type, enabled=False):
        for batch in range(batches):
            for head in range(heads):
                keys, values = (t[batch, head * k.shape[1] // heads].to(dtype) for t in (k, v))
                head_mask = None if mask is None else head_of(mask, batch, head)
                for rows, added in query_chunks(queries, len(keys), head_mask, causal, keys):
                    logits = (q[batch, head, rows].to(dtype) * softmax_scale(scale, dim)) @ keys.T + added
                    unattended = logits.amax(1, keepdim=True) == -torch.inf
                    out[batch, head, rows] = (logits.softmax(1) @ values).masked_fill_(unattended, 0)
    return out
