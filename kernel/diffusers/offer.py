"""Offers one call to the policy: directly, or from a compiled graph as an operator that hides it from the compiler."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .._ops import add_op_namespace_prefix
from ..calls.sdpa import in_token_major_memory, torch_attention
from ..policy import Call
from ..reference.exact import token_major_like
from .patch import Place


def offer(place: Place, *arguments: Any) -> list[Tensor]:
    return OPERATOR(place.handle, *arguments) if torch.compiler.is_compiling() else _attend(place, *arguments)


def _attend(
    place: Place, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, lse: bool
) -> list[Tensor]:
    """The result, from whichever kernel is chosen, and if `lse` its log-sum-exp."""
    lse_out = q.new_empty(q.shape[:3], dtype=torch.float32) if lse else None
    out = place.denoiser.attend(place, Call(q, k, v, mask, scale, causal, lse_out=lse_out))
    if out is not None:
        return [out] if lse_out is None else [out, lse_out]
    if lse:
        return _torch_attention_and_lse(q, k, v, scale)
    return [torch_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])]


def _torch_attention_and_lse(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> list[Tensor]:
    """For plain calls only, which are all that a ring makes. Torch's public function drops the log-sum-exp."""
    aten = torch.ops.aten
    if not q.is_cuda:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
    elif q.shape[3] % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, False)):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, scale=scale)
    return [out, lse[:, :, : q.shape[2]].float()]  # the last of them pads its rows


def _run(handle: Tensor, *arguments: Any) -> list[Tensor]:
    out, *lse = _attend(Place.of(handle), *arguments)
    return [in_token_major_memory(out), *(tensor.contiguous() for tensor in lse)]


def _describe(handle: Tensor, q: Tensor, *arguments: Any) -> list[Tensor]:
    lse = [q.new_empty(q.shape[:3], dtype=torch.float32)] if arguments[-1] else []
    return [token_major_like(q, q.dtype), *lse]


_NAME = add_op_namespace_prefix("diffusers_attention")
torch.library.define(
    _NAME,
    "(Tensor handle, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool lse) -> Tensor[]",
    # A CUDA graph would replay one step's decisions. Torch 2.7 has no such tag, and no graphs with CPU inputs.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _describe)
OPERATOR: Any = functools.reduce(getattr, _NAME.split("::"), torch.ops).default
