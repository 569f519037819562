"""SageAttention 2's call forms, so that its callers move here by changing one import."""

from __future__ import annotations

from itertools import groupby, pairwise
from typing import Any, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix
from ..contract.errors import AttentionError
from .dense import attention

# They choose among SageAttention's kernels, or allow what is always allowed here.
_TUNING = frozenset(
    ("qk_quant_gran", "pv_accum_dtype", "smooth_k", "smooth_v", "quantization_backend", "enable_gqa", "deterministic")
)
# Callers pass on SDPA's and FlashAttention's keywords. These values of them, and None, ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "dropout_p": (0,),
    "softcap": (0,),
    "window_size": ((-1, -1), [-1, -1]),
    "causal": (False,),
    "return_lse": (False,),
    "return_attn_probs": (False,),
    "return_softmax": (False,),
}


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    precision: str = "fast",
    causal: bool | None = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` with the arguments of `sageattention.sageattn`.

    Args:
        q, k, v: [batch, heads, tokens, dim] for "HND", and [batch, tokens, heads, dim] for "NHD".
        attn_mask: boolean or additive, broadcast to [batch, heads, queries, keys] in both layouts.
        causal: FlashAttention's name for `is_causal`, which yunchang and xDiT pass.

    Returns:
        A contiguous tensor of q's shape. With `return_lse`, also the float32 log-sum-exp, [batch, heads, queries].
    """
    scale = _read_keywords(sm_scale, keywords)
    if not isinstance(tensor_layout, str) or tensor_layout not in ("HND", "NHD"):
        raise AttentionError(f'tensor_layout is {tensor_layout!r}; it must be "HND" or "NHD"', "tensor_layout")
    token_major = tensor_layout == "NHD"
    _check_axes(q, k, v, 4)
    if token_major:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if causal and q.shape[2] != k.shape[2]:
        raise AttentionError(
            "causal needs as many queries as keys, since FlashAttention aligns them at the end and we at the start",
            "causal",
        )
    options: dict[str, Any] = {"scale": scale, "causal": is_causal or bool(causal), "precision": precision}
    if return_lse:
        out, lse = attention(q, k, v, attn_mask, return_lse=True, **options)
    else:
        out, lse = attention(q, k, v, attn_mask, **options), None
    out = (out.transpose(1, 2) if token_major else out).contiguous()
    return out if lse is None else (out, lse)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    precision: str = "fast",
    **keywords: Any,
) -> Tensor:
    """Attention within each of several packed sequences, with the arguments of `sageattention.sageattn_varlen`.

    Args:
        q, k, v: [tokens, heads, dim].
        cu_seqlens_q, cu_seqlens_k: where each sequence starts, and where the last ends. The host reads them, and so
            waits for the GPU unless they are on the CPU.

    Returns:
        A contiguous tensor of q's shape. Rows outside every sequence are zero.
    """
    scale = _read_keywords(sm_scale, keywords)
    _check_axes(q, k, v, 3)
    for name, bounds in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if not isinstance(bounds, Tensor) or bounds.dim() != 1 or bounds.dtype not in (torch.int32, torch.int64):
            raise AttentionError(f"{name} must be a vector of int32 or int64", name)
    if len(cu_seqlens_k) != len(cu_seqlens_q):
        raise AttentionError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} entries; it must have cu_seqlens_q's, {len(cu_seqlens_q)}",
            "cu_seqlens_k",
        )
    if v.shape != k.shape:
        raise AttentionError(f"v has shape {tuple(v.shape)}; it must have k's, {tuple(k.shape)}", "v")
    run = _packed_operator if torch.compiler.is_compiling() else _packed
    return run(q, k, v, cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k), is_causal, scale, precision)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool,
    scale: Optional[float],  # noqa: UP045 (torch 2.7 reads these annotations, and knows only this form)
    precision: str,
) -> Tensor:
    """One call for each run of equal lengths. Padding all to the longest would double HunyuanVideo's work."""
    first_query, query_counts = _sequences("q", cu_seqlens_q, len(q), max_seqlen_q)
    first_key, key_counts = _sequences("k", cu_seqlens_k, len(k), max_seqlen_k)
    parts = [q.new_zeros(first_query, *q.shape[1:])]
    for (queries, keys), run in groupby(zip(query_counts, key_counts, strict=True)):
        batch = len(list(run))
        out = attention(
            _batched(q, first_query, batch, queries),
            _batched(k, first_key, batch, keys),
            _batched(v, first_key, batch, keys),
            scale=scale,
            causal=causal,
            precision=precision,
        )
        parts.append(out.transpose(1, 2).flatten(0, 1))
        first_query, first_key = first_query + batch * queries, first_key + batch * keys
    parts.append(q.new_zeros(len(q) - first_query, *q.shape[1:]))
    whole = [part for part in parts if len(part) == len(q)]
    return whole[0] if whole else torch.cat(parts)


_packed_operator = torch.library.custom_op(add_op_namespace_prefix("packed_attention"), _packed, mutates_args=())
_packed_operator.register_fake(lambda q, *_: q.new_empty(q.shape))


def _batched(packed: Tensor, first: int, batch: int, tokens: int) -> Tensor:
    return packed[first : first + batch * tokens].unflatten(0, (batch, tokens)).transpose(1, 2)


def _sequences(side: str, cumulative: Tensor, tokens: int, longest: int) -> tuple[int, list[int]]:
    """Where the first sequence starts, and the length of each."""
    name, bounds = f"cu_seqlens_{side}", cumulative.tolist()
    if not bounds or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > tokens:
        raise AttentionError(f"{name} must rise, and stay between 0 and the {tokens} tokens of {side}", name)
    lengths = [end - start for start, end in pairwise(bounds)]
    if max(lengths, default=0) > longest:
        name = f"max_seqlen_{side}"
        raise AttentionError(f"{name} is {longest}, but a sequence has {max(lengths)} tokens", name)
    return bounds[0], lengths


def _check_axes(q: Tensor, k: Tensor, v: Tensor, axes: int) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.dim() != axes:
            raise AttentionError(f"{name} must be a tensor with {axes} axes", name)


def _read_keywords(scale: float | None, keywords: dict[str, Any]) -> float | None:
    """The softmax scale, under any of its names. SageAttention drops other keywords; we refuse those that matter."""
    for name, value in keywords.items():
        if value is None or name in _TUNING:
            continue
        if name in ("scale", "softmax_scale"):
            if scale is not None and scale != value:
                raise AttentionError(f"{name} is {value!r}, but the scale is already given as {scale!r}", name)
            scale = value
        elif isinstance(value, Tensor) or value not in _NEUTRAL.get(name, ()):
            raise AttentionError(f"{name} is not supported, and to ignore it could give a wrong result", name)
    return scale
