"""The public call, as a direct launch and as a torch operator."""

from __future__ import annotations

from typing import Optional

import torch
from torch import Tensor

from . import masks
from ._ops import add_op_namespace_prefix
from .cards import card_of
from .checks import HALF_TYPES, check_k_range, check_options, check_tensors, softmax_scale
from .config import needs_room
from .errors import AttentionError, KernelUnavailable
from .exact import token_major_like
from .jit.errors import JitError
from .plan import Plan, check_limits, is_aligned
from .selfcheck import verify
from .variants import Variant

_MAX_PLANS = 1024
_plans: dict[tuple[object, ...], Plan] = {}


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
) -> Tensor:
    """softmax(scale · q kᵀ + mask) v on the INT8 kernel.

    Args:
        q: [batch, heads, queries, dim], fp16 or bf16, on an NVIDIA GPU, in any strides; dim is at most 256.
        k, v: [batch, key heads, keys, dim]; key heads divide heads.
        mask: boolean (True keeps) or additive, broadcast to [batch, heads, queries, keys].
        scale: 1 / sqrt(dim) if None.
        causal: query i sees keys 0 to i, as in SDPA.
        precision: "fast" has QK and PV in 8 bits; "accurate" has PV in 16.
        target: one of TARGETS, to force that architecture's code and tiles.
        k_range: multiplies the range that K is quantized to; below 1 it clips. A number, or one float32 on q's device.

    Returns:
        [batch, heads, queries, dim], a view of [batch, queries, heads, dim] memory. A fully masked row is zero.

    Raises:
        AttentionError: for bad input, and as KernelUnavailable where the kernel cannot run.
    """
    plain = type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor)
    if not torch.compiler.is_compiling() and plain:
        # The operator's dispatch would double the host time of a call.
        return _launch(q, k, v, mask, scale, causal, precision, target, k_range)
    _check(q, k, v, mask, scale, causal, precision, target)
    _check_no_gradient(q, k, v, mask)
    check_k_range(k_range, q.device)
    if k_range is not None and not isinstance(k_range, Tensor):
        # As a tensor, a new value needs no new graph.
        k_range = q.new_ones((), dtype=torch.float32) * k_range
    return _operator(q, k, v, mask, scale, bool(causal), precision, target, k_range)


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
) -> Tensor:
    return _launch(q, k, v, mask, scale, causal, precision, target, k_range)


@_operator.register_fake
def _(q: Tensor, *_arguments: object, **_keywords: object) -> Tensor:
    return token_major_like(q, q.dtype)


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    precision: str,
    target: str | None,
    k_range: float | Tensor | None,
) -> Tensor:
    try:
        key = (_layout(q), _layout(k), _layout(v), mask is not None and _layout(mask), scale, causal, precision, target)
        plan = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError) as error:
        _check(q, k, v, mask, scale, causal, precision, target)
        raise AttentionError(
            f"q, k, v and mask must have memory of their own, as under vmap they do not: {error}"
        ) from error
    if plan is None:
        _check(q, k, v, mask, scale, causal, precision, target)
    if torch.is_grad_enabled():
        _check_no_gradient(q, k, v, mask)
    if k_range is not None:
        check_k_range(k_range, q.device)
    if plan is None:
        card_of(q.device)
        if q.numel() == 0 or k.numel() == 0:
            return token_major_like(q, q.dtype).zero_()
        check_limits(q, k)
    if causal and k.shape[2] > q.shape[2]:
        k, v, mask = masks.without_future_keys(k, v, mask, q.shape[2])
    prepared = masks.NO_MASK if mask is None else masks.for_kernel(mask, q.shape[1] // k.shape[1], causal)
    if plan is None:
        card = card_of(q.device)
        tiles = card.tiles(target, q.shape[3], precision, needs_room(mask is not None, prepared.dense, causal))
        mask_dtype = None if mask is None else mask.dtype
        variant = Variant(tiles, q.dtype, mask_dtype, prepared.dense, bool(causal), is_aligned(q, k, v))
        with torch.cuda.device(q.device):
            capturing = torch.cuda.is_current_stream_capturing()
        # The check reads its result back, which a graph cannot hold: it waits for the first call outside one.
        verify(card, variant, measure=not capturing)
        plan = Plan(card, variant, q, k, v, prepared, softmax_scale(scale, q.shape[3]))
        if not capturing:
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[key] = plan
    try:
        out = plan.run(q, k, v, prepared, k_range)
    except JitError as error:
        raise KernelUnavailable(f"the driver refused the INT8 kernel: {error}") from error
    return masks.fill_uniform_rows(out, v, mask, causal) if prepared.dense else out


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    precision: str,
    target: str | None,
) -> None:
    check_tensors(q, k, v, mask, HALF_TYPES)
    check_options(q.shape[3], scale, causal, precision, target)


def _check_no_gradient(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise AttentionError(f"{name} requires a gradient; INT8 attention has none, so use torch.no_grad()", name)
