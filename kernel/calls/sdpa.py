"""Torch's attention call: on the INT8 kernel where that can run and is faster, and on torch's otherwise."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function

from .._ops import add_op_namespace_prefix
from ..contract.errors import AttentionError, KernelUnavailable, is_out_of_memory
from ..contract.masks import runs_dense
from ..reference.exact import token_major_like
from ..runtime.speed_rule import is_faster
from .dense import attention

# Not looked up in torch.nn.functional, where a program may have put the function below.
torch_attention = torch._C._nn.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes all that torch's function takes. What the kernel declines gets torch's own result, or its error."""
    if attn_mask is not None and type(attn_mask).__module__ == "torch.nn.attention.bias":
        # Torch's mask objects hold no values. They act on a call of whatever stands in torch.nn.functional.
        call = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        return attn_mask.__torch_function__(functional.scaled_dot_product_attention, (), call)
    if not _on_a_card(query) or why_torch_only(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
        return torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    # A compiler, or a takeover such as `enable`'s, sees the call only as an operator.
    run = SDPA_OPERATOR if torch.compiler.is_compiling() or has_torch_function((query,)) else _faster_of_the_two
    return run(*as_autocast_would(query, key, value, attn_mask), is_causal, scale, enable_gqa)


def why_torch_only(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, enable_gqa: bool
) -> str | None:
    """Why an SDPA call is not one that `attention` has a meaning for, on any card. A compiler can trace this."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not all(_is_plain(tensor) for tensor in tensors):
        return "not plain tensors"
    if dropout_p or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return "needs gradients or dropout"
    if not q.dim() == k.dim() == v.dim() == 4:
        return "not four-dimensional"
    if k.shape != v.shape or k.shape[0] != q.shape[0] or (k.shape[1] != q.shape[1] and not enable_gqa):
        return "q, k and v differ in shape"
    if causal and mask is not None:
        return "both causal and masked"
    autocast = torch.is_autocast_enabled(q.device.type)
    if mask is not None and (mask.dim() < 2 or not (autocast or mask.dtype in (torch.bool, torch.float32, q.dtype))):
        return "a mask that torch refuses"
    return None


def as_autocast_would(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Under autocast, torch's function converts its arguments, and models count on that."""
    if not torch.is_autocast_enabled(q.device.type):
        return q, k, v, mask
    dtype = torch.get_autocast_dtype(q.device.type)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    return convert(q), convert(k), convert(v), None if mask is None else convert(mask)


def in_token_major_memory(out: Tensor) -> Tensor:
    """An operator has promised the compiler one layout, whichever kernel runs."""
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _is_plain(tensor: object) -> bool:
    # An exporter traces with subclasses of its own.
    known = isinstance(tensor, Tensor) and (type(tensor) is Tensor or torch.compiler.is_compiling())
    return known and not tensor.is_nested  # type: ignore[attr-defined]


def _on_a_card(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cuda


def _faster_of_the_two(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    batch, heads, queries, head_dim = q.shape
    sizes = (batch, heads, queries, k.shape[2], head_dim)
    try:
        if is_faster(q.device, *sizes, "fast", runs_dense(q, k, mask, causal), dtype=q.dtype, masked=mask is not None):
            return attention(q, k, v, mask, scale=scale, causal=causal)
    except KernelUnavailable as reason:
        _warn_once(str(reason))
    except AttentionError:
        pass  # Torch either takes the call or has its own words for the fault.
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return torch_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=enable_gqa)


@torch.library.custom_op(add_op_namespace_prefix("scaled_dot_product_attention"), mutates_args=())
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Optional[Tensor],  # noqa: UP045 (torch 2.7 reads these annotations, and knows only this form)
    causal: bool,
    scale: Optional[float],  # noqa: UP045
    enable_gqa: bool,
) -> Tensor:
    """The choice is made when the graph runs, since it needs the card and the real lengths."""
    return in_token_major_memory(_faster_of_the_two(q, k, v, mask, causal, scale, enable_gqa))


_operator.register_fake(lambda q, *_: token_major_like(q, q.dtype))
SDPA_OPERATOR: Any = _operator._opoverload


@cache
def _warn_once(reason: str) -> None:
    logging.getLogger("int8_attention").warning("INT8 attention is using torch's attention: %s", reason)
