"""From a call's tensors to a checked variant and its plan, which later calls of the same layout find again."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import masks
from ..contract.checks import check_call, check_k_range, check_no_gradient, softmax_scale
from ..contract.errors import AttentionError, KernelUnavailable
from ..contract.tiles import needs_room
from ..jit.errors import JitError
from ..reference.exact import token_major_like
from .cards import card_of
from .plan import Extras, Plan, check_limits, is_aligned
from .selfcheck import verify
from .variants import Variant

_MAX_PLANS = 1024
_plans: dict[tuple[object, ...], Plan] = {}


class Options(NamedTuple):
    scale: float | None
    causal: bool
    precision: str
    target: str | None
    sparse: bool = False  # draw key tiles, where the call allows it
    text_last: bool = False


def is_direct(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether a call can pass by the torch operator, whose dispatch would double its host time."""
    plain = type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor)
    return not torch.compiler.is_compiling() and plain


def launch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, extras: Extras) -> Tensor:
    """Checks the call, and runs it. Outputs in `extras` keep their values where nothing is launched for them."""
    scale, causal, precision, target, sparse, text_last = options
    try:
        key = (_layout(q), _layout(k), _layout(v), mask is not None and _layout(mask), options)
        plan = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError) as error:
        check_call(q, k, v, mask, scale, causal, precision, target)
        raise AttentionError(
            f"q, k, v and mask must have memory of their own, as under vmap they do not: {error}"
        ) from error
    if plan is None:
        check_call(q, k, v, mask, scale, causal, precision, target)
    if torch.is_grad_enabled():
        check_no_gradient(q, k, v, mask)
    if extras.k_range is not None:
        check_k_range(extras.k_range, q.device)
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
        sparse = sparse and not prepared.dense and tiles.can_be_sparse(k.shape[2])
        mask_dtype = None if mask is None else mask.dtype
        variant = Variant(tiles, q.dtype, mask_dtype, prepared.dense, bool(causal), is_aligned(q, k, v), sparse)
        with torch.cuda.device(q.device):
            capturing = torch.cuda.is_current_stream_capturing()
        # The check reads its result back, which a graph cannot hold: it waits for the first call outside one.
        verify(card, variant, measure=not capturing)
        plan = Plan(card, variant, q, k, v, prepared, softmax_scale(scale, q.shape[3]), text_last)
        if not capturing:
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[key] = plan
    try:
        out = plan.run(q, k, v, prepared, extras)
    except JitError as error:
        raise KernelUnavailable(f"the driver refused the INT8 kernel: {error}") from error
    return masks.fill_uniform_rows(out, v, mask, causal) if prepared.dense else out


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16
