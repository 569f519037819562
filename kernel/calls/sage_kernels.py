"""The names of SageAttention's single kernels. Those with PV in 16 bits are "accurate" here, and those in 8 "fast".

Their arguments keep SageAttention's positions. The ones that tune its quantization and sums change nothing.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .sage import sageattn


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sageattn` with precision "accurate"."""
    keywords = {"precision": "accurate", "attn_mask": attn_mask, **keywords}
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **keywords)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sageattn` with precision "accurate"."""
    keywords = {"precision": "accurate", **keywords}
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **keywords)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sageattn` with precision "fast"."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **keywords)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sageattn` with precision "fast", on any card."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **keywords)
