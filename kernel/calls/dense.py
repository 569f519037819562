"""The public call, as a direct launch and as a torch operator."""

from __future__ import annotations

from typing import Any, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix
from ..contract.checks import check_call, check_k_range, check_no_gradient
from ..reference.exact import token_major_like
from ..runtime.launch import Options, is_direct, launch
from ..runtime.plan import Extras

_NO_EXTRAS = Extras()


def attention(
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
    """softmax(scale · q kᵀ + mask) v on the INT8 kernel.

    Args:
        q: [batch, heads, queries, dim], fp16, bf16 or fp32, on an NVIDIA GPU, in any strides; dim is at most 256.
        k, v: [batch, key heads, keys, dim]; key heads divide heads.
        mask: boolean (True keeps) or additive, broadcast to [batch, heads, queries, keys].
        scale: 1 / sqrt(dim) if None.
        causal: query i sees keys 0 to i, as in SDPA.
        precision: "fast" has QK and PV in 8 bits; "accurate" has PV in 16.
        target: one of TARGETS, to force that architecture's code and tiles.
        k_range: multiplies the range that K is quantized to; below 1 it clips. A number, or one float32 on q's device.
        return_lse: also return the natural log-sum-exp of each row's logits, float32 [batch, heads, queries], by which
            results on parts of the keys can be merged. It is -inf for a fully masked row.

    Returns:
        [batch, heads, queries, dim], a view of [batch, queries, heads, dim] memory. A fully masked row is zero.

    Raises:
        AttentionError: for bad input, and as KernelUnavailable where the kernel cannot run.
    """
    if not return_lse and is_direct(q, k, v, mask):
        extras = _NO_EXTRAS if k_range is None else Extras(k_range)
        return launch(q, k, v, mask, Options(scale, causal, precision, target), extras)
    check_call(q, k, v, mask, scale, causal, precision, target)
    check_no_gradient(q, k, v, mask)
    check_k_range(k_range, q.device)
    if k_range is not None and not isinstance(k_range, Tensor):
        # As a tensor, a new value needs no new graph.
        k_range = q.new_ones((), dtype=torch.float32) * k_range
    out, lse = _operator(q, k, v, mask, scale, bool(causal), precision, target, k_range, bool(return_lse))
    return (out, lse) if return_lse else out


@torch.library.custom_op(add_op_namespace_prefix("attention"), mutates_args=())
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Optional[Tensor],  # noqa: UP045 (torch 2.7 reads these annotations, and knows only this form)
    scale: Optional[float],  # noqa: UP045
    causal: bool,
    precision: str,
    target: Optional[str],  # noqa: UP045
    k_range: Optional[Tensor],  # noqa: UP045
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    lse = _empty_lse(q, return_lse)
    if k.numel() == 0:
        lse.fill_(-torch.inf)
    extras = Extras(k_range, lse if return_lse else None)
    return launch(q, k, v, mask, Options(scale, causal, precision, target), extras), lse


@_operator.register_fake
def _(q: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    return token_major_like(q, q.dtype), _empty_lse(q, bool(arguments[-1]))


def _empty_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:3] if wanted else 0, dtype=torch.float32)
